"""Native code that shares a stage's tasks between the caller and sleeping helper threads.

The caller works too, and waits only for tasks that a helper has claimed, never for a helper that
the system has yet to schedule. So a core that is busy with something else costs little.
"""

from functools import cache

import numpy as np
from numba import int32, int64, uint8

from optrules.cpu import system
from optrules.cpu.compiling import NativeFunction, c_function, internal
from optrules.cpu.intrinsics import call, exchange, fetch_add, pointer, record, stack_words
from optrules.cpu.tables import CHUNK, CODED, HELPER, JOB, LOOP, OPERAND, POOL, STAGED, TASK
from optrules.graph.blocks import BLOCK

_UNFINISHED, _USERS, _CLAIMS = 0, 8, JOB.itemsize
_CLAIMED, _READY, _HELPER_SIZE = 8, 16, HELPER.itemsize
# About as long as a task takes. Sleeping sooner would hand this core to a spinning BLAS thread.
_TRIES_BEFORE_SLEEP = 5000


@internal
def run_stage(program: np.record, stage: np.record, buffers: int, room: int) -> None:
    """`room` has a word for each of a kernel's operands, and one for its position."""
    threads = min(stage.most_threads, record(program.pool, POOL, 0).limit)
    # On the heap, because a helper may first look at it after this call has returned.
    address = system.allocate(_CLAIMS + 8 * threads) if threads > 1 else 0
    done = system.new_lock() if address else 0
    if not done:
        if address:
            system.free(address)
        for i in range(stage.task_count):
            _run_task(record(stage.tasks, TASK, i), buffers, room)
        return

    job = record(address, JOB, 0)
    job.unfinished, job.users, job.threads, job.done = stage.task_count, threads, threads, done
    job.tasks, job.task_count = stage.tasks, stage.task_count
    job.buffers, job.most_operands = buffers, program.most_operands
    for share in range(threads):
        pointer(address + _CLAIMS, int64)[share] = 0
    system.acquire(done, 1)
    for share in range(1, threads):
        _offer(program, share, address)
    if not _claim_tasks(address, int64(0)):
        _wait(done)
    system.release(done)
    _leave(address)


@internal
def _offer(program: np.record, share: int, job: int) -> None:
    """Put the job in a helper's mailbox, starting that helper if need be."""
    address = record(program.pool, POOL, 0).helpers + share * _HELPER_SIZE
    helper = record(address, HELPER, 0)
    # With no GIL, several callers can be here. One starts the helper, and the rest do without it.
    if not fetch_add(address + _READY, 0) and not exchange(address + _CLAIMED, 1):
        helper.wake, helper.share = system.new_lock(), share
        if helper.wake:
            system.acquire(helper.wake, 1)
            helper.thread = system.start_thread(program.helper_main, address)
            exchange(address + _READY, int64(helper.thread != -1))
    if not fetch_add(address + _READY, 0):
        _leave(job)
        return
    system.keep_off_this_core(helper.thread)
    unread = exchange(address, job)
    if unread:
        _leave(unread)
    else:
        system.release(helper.wake)


def _helper_main(address: int) -> None:
    helper = record(address, HELPER, 0)
    while system.acquire(helper.wake, 1):
        job = exchange(address, 0)
        if _claim_tasks(job, helper.share):
            system.release(record(job, JOB, 0).done)
        _leave(job)


@cache
def compiled_helper_main() -> NativeFunction:
    return c_function(_helper_main, "void(int64)")


@internal
def _claim_tasks(address: int, own: int) -> bool:
    """Work until no task is unclaimed. True if this thread finished the stage.

    Each thread starts on a share of its own, which its core may still hold in cache from the last
    step, and then takes what is left of the others'.
    """
    job = record(address, JOB, 0)
    room = stack_words(job.most_operands)
    for turn in range(job.threads):
        share = (own + turn) % job.threads
        while True:
            claimed = fetch_add(address + _CLAIMS + 8 * share, 1)
            index = share * job.task_count // job.threads + claimed
            if index >= (share + 1) * job.task_count // job.threads:
                break
            _run_task(record(job.tasks, TASK, index), job.buffers, room)
            if fetch_add(address + _UNFINISHED, -1) == 1:
                return True
    return False


@internal
def _wait(lock: int) -> None:
    for _ in range(_TRIES_BEFORE_SLEEP):
        if system.acquire(lock, 0):
            return
    system.acquire(lock, 1)


@internal
def _leave(job: int) -> None:
    if fetch_add(job + _USERS, -1) == 1:
        system.free_lock(record(job, JOB, 0).done)
        system.free(job)


@internal
def _run_task(task: np.record, buffers: int, room: int) -> None:
    loop = record(task.loop, LOOP, 0)
    if loop.gate and not pointer(_address(buffers, loop.gate, int64(0)), uint8)[0]:
        return
    if loop.coded_count:
        _run_in_chunks(task, buffers, room)
    else:
        _run_range(task, buffers, room, task.start, task.stop, int64(0))


@internal
def _run_in_chunks(task: np.record, buffers: int, room: int) -> None:
    """Decode some 8-bit blocks, call the kernel on their floats, and encode those."""
    loop, table = record(task.loop, LOOP, 0), stack_words(7)
    floats = stack_words(loop.coded_count * CHUNK // 2 + 8) + 63 & -64
    words = pointer(table, int64)
    for start in range(task.start, task.stop, CHUNK):
        count = min(CHUNK, task.stop - start)
        blocks = (count + BLOCK - 1) // BLOCK
        for is_after in range(2):
            if is_after:
                _run_range(task, buffers, room, start, start + count, floats - 4 * start)
            for i in range(loop.coded_count):
                coded = record(loop.coded, CODED, i)
                codes = pointer(buffers, int64)[coded.buffer] + coded.offset
                words[0], words[1] = codes + start, codes + coded.headers + 2 * (start // BLOCK)
                words[2], words[5] = floats + 4 * CHUNK * i, start
                if not is_after and coded.decode:
                    call(coded.decode, table, blocks)
                if not is_after or not coded.encode:
                    continue
                if pointer(_address(buffers, coded.seeds, int64(2)), uint8)[0]:
                    for padding in range(count, blocks * BLOCK):
                        pointer(words[2], int32)[padding] = 0
                    words[3] = _address(buffers, coded.seeds, int64(0))
                    words[4] = _address(buffers, coded.seeds, int64(1))
                    stride = pointer(loop.strides, int64)[coded.fetches]
                    words[6] = pointer(room, int64)[coded.fetches] + CHUNK * stride
                    call(coded.encode, table, blocks)


@internal
def _address(buffers: int, operands: int, index: int) -> int:
    operand = record(operands, OPERAND, index)
    return pointer(buffers, int64)[operand.buffer] + operand.offset


@internal
def _run_range(
    task: np.record, buffers: int, room: int, position: int, stop: int, staged: int
) -> None:
    """Call the kernel on each run along the innermost axis, from `position` up to `stop`."""
    loop = record(task.loop, LOOP, 0)
    bases, addresses = pointer(buffers, int64), pointer(room, int64)
    lengths, strides = pointer(loop.lengths, int64), pointer(loop.strides, int64)
    width = loop.operand_count
    while position < stop:
        addresses[width] = position
        for j in range(width):
            operand = record(loop.operands, OPERAND, j)
            base = staged if operand.buffer == STAGED else bases[operand.buffer]
            addresses[j] = base + operand.offset + task.part * operand.part_stride
        rest, axis, column = position, 0, 0
        while rest:
            rest, index = divmod(rest, lengths[axis])
            for j in range(width):
                addresses[j] += index * strides[axis * width + j]
            if axis == 0:
                column = index
            axis += 1
        count = min(lengths[0] - column, stop - position)
        call(loop.kernel, room, count)
        position += count
