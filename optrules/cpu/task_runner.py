"""Native code that runs one task."""

from optrules.cpu.primitives import INT8, INT64, call, pointer, record, smaller
from optrules.cpu.tables import HEAD, LOOP, OPERAND, TASK


def run_task(address: int, buffers: int, room: int) -> None:
    """Call the kernel on each run along the innermost axis."""
    task = record(address, TASK, 0)
    loop, bases = record(task.loop, LOOP, 0), pointer(buffers, INT64)
    if loop.gate:
        gate = record(loop.gate, OPERAND, 0)
        if not pointer(bases[gate.buffer] + gate.offset, INT8)[0]:
            return
    table, addresses = pointer(room, INT64), pointer(room + 8 * HEAD, INT64)
    lengths, strides = pointer(loop.lengths, INT64), pointer(loop.strides, INT64)
    position, width = task.start, loop.operand_count
    while position < task.stop:
        table[0], table[1] = position, loop.size
        for j in range(width):
            operand = record(loop.operands, OPERAND, j)
            addresses[j] = bases[operand.buffer] + operand.offset + task.part * operand.part_stride
        rest, axis, column = position, 0, 0
        while rest:
            rest, index = rest // lengths[axis], rest % lengths[axis]
            for j in range(width):
                addresses[j] += index * strides[axis * width + j]
            if axis == 0:
                column = index
            axis += 1
        count = smaller(lengths[0] - column, task.stop - position)
        call(loop.kernel, room, count)
        position += count
