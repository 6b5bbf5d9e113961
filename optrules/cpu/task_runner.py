"""Native code that runs one task."""

from optrules.cpu.primitives import INT8, INT32, INT64, call, pointer, record, smaller, stack_words
from optrules.cpu.tables import CHUNK, CODED, LOOP, OPERAND, STAGED, TASK
from optrules.graph.blocks import BLOCK


def run_task(address: int, buffers: int, room: int) -> None:
    task = record(address, TASK, 0)
    loop = record(task.loop, LOOP, 0)
    if loop.gate and not pointer(_address(buffers, loop.gate, 0), INT8)[0]:
        return
    if loop.coded_count:
        _run_in_chunks(address, buffers, room)
    else:
        _run_range(address, buffers, room, task.start, task.stop, 0)


def _run_in_chunks(address: int, buffers: int, room: int) -> None:
    """Decode some 8-bit blocks, call the kernel on their floats, and encode those."""
    task, table = record(address, TASK, 0), stack_words(7)
    loop, words = record(task.loop, LOOP, 0), pointer(table, INT64)
    floats = stack_words(loop.coded_count * CHUNK // 2 + 8) + 63 & -64
    for start in range(task.start, task.stop, CHUNK):
        count = smaller(CHUNK, task.stop - start)
        blocks = (count + BLOCK - 1) // BLOCK
        for is_after in range(2):
            if is_after:
                _run_range(address, buffers, room, start, start + count, floats - 4 * start)
            for i in range(loop.coded_count):
                coded = record(loop.coded, CODED, i)
                codes = pointer(buffers, INT64)[coded.buffer] + coded.offset
                words[0], words[1] = codes + start, codes + coded.headers + 2 * (start // BLOCK)
                words[2], words[5] = floats + 4 * CHUNK * i, start
                if not is_after and coded.decode:
                    call(coded.decode, table, blocks)
                is_due = is_after and coded.encode
                if is_due and pointer(_address(buffers, coded.seeds, 2), INT8)[0]:
                    for padding in range(count, blocks * BLOCK):
                        pointer(words[2], INT32)[padding] = 0
                    words[3] = _address(buffers, coded.seeds, 0)
                    words[4] = _address(buffers, coded.seeds, 1)
                    stride = pointer(loop.strides, INT64)[coded.fetches]
                    words[6] = pointer(room, INT64)[coded.fetches] + CHUNK * stride
                    call(coded.encode, table, blocks)


def _address(buffers: int, operands: int, index: int) -> int:
    operand = record(operands, OPERAND, index)
    return pointer(buffers, INT64)[operand.buffer] + operand.offset


def _run_range(
    address: int, buffers: int, room: int, position: int, stop: int, staged: int
) -> None:
    """Call the kernel on each run along the innermost axis, from `position` up to `stop`."""
    task = record(address, TASK, 0)
    loop = record(task.loop, LOOP, 0)
    bases, addresses = pointer(buffers, INT64), pointer(room, INT64)
    lengths, strides = pointer(loop.lengths, INT64), pointer(loop.strides, INT64)
    width = loop.operand_count
    while position < stop:
        addresses[width] = position
        for j in range(width):
            operand = record(loop.operands, OPERAND, j)
            base = staged if operand.buffer == STAGED else bases[operand.buffer]
            addresses[j] = base + operand.offset + task.part * operand.part_stride
        rest, axis, column = position, 0, 0
        while rest:
            rest, index = rest // lengths[axis], rest % lengths[axis]
            for j in range(width):
                addresses[j] += index * strides[axis * width + j]
            if axis == 0:
                column = index
            axis += 1
        count = smaller(lengths[0] - column, stop - position)
        call(loop.kernel, room, count)
        position += count
