"""The native code that runs every plan, from the tables that `program` lays out.

A large stage starts helper threads, which claim tasks one at a time beside the caller and then
exit. The caller waits for claimed tasks only, never for a helper that the system has not yet
scheduled. No thread or lock outlives its stage's work, so forking is safe.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import int32, int64, types, uint8

from optrules.cpu.compiling import c_function, internal
from optrules.cpu.intrinsics import call, call_python, copy_bytes, fetch_add, pointer, record, stack_words


def _record(fields: str) -> np.dtype:
    return np.dtype([(name, "int64") for name in fields.split()])


# A field with a plural name holds the address of an array.
PROGRAM = _record(
    "stages stage_count lengths length_count buffer_count flags flag_count "
    "preset preset_size scratch_size most_operands thread_limit helper complain"
)
STAGE = _record("tasks task_count most_threads")
# Elements `start` to `stop` of a loop, which make up its `part`-th task.
TASK = _record("loop start stop part")
# `lengths` are the loop's axes, innermost first. `strides` has a row of operands for each.
LOOP = _record("kernel operands operand_count lengths strides")
OPERAND = _record("buffer offset part_stride")
# What the threads of one stage share. The first three fields are atomic counters.
JOB = _record("claimed unfinished users done tasks task_count buffers most_operands")
_CLAIMED, _UNFINISHED, _USERS, _JOB_SIZE = 0, 8, 16, JOB.itemsize
WRONG_SHAPE, NO_MEMORY = -1, -2

# CPython's portable wrappers of the system's allocator and threads. None needs the GIL.
_allocate = types.ExternalFunction("PyMem_RawMalloc", int64(int64))
_free = types.ExternalFunction("PyMem_RawFree", types.void(int64))
_start_thread = types.ExternalFunction("PyThread_start_new_thread", int32(int64, int64))
_new_lock = types.ExternalFunction("PyThread_allocate_lock", int64())
_free_lock = types.ExternalFunction("PyThread_free_lock", types.void(int64))
_acquire = types.ExternalFunction("PyThread_acquire_lock", int32(int64, int32))
_release = types.ExternalFunction("PyThread_release_lock", types.void(int64))


@internal
def _run_task(task: Any, buffers: Any, room: int) -> None:
    """Call the kernel on each of the task's runs along the innermost axis."""
    loop = record(task.loop, LOOP, 0)
    addresses = pointer(room, int64)
    lengths, strides = pointer(loop.lengths, int64), pointer(loop.strides, int64)
    width = loop.operand_count
    position = task.start
    while position < task.stop:
        for j in range(width):
            operand = record(loop.operands, OPERAND, j)
            addresses[j] = buffers[operand.buffer] + operand.offset + task.part * operand.part_stride
        rest, axis, column = position, 0, 0
        while rest:
            rest, index = divmod(rest, lengths[axis])
            for j in range(width):
                addresses[j] += index * strides[axis * width + j]
            if axis == 0:
                column = index
            axis += 1
        count = min(lengths[0] - column, task.stop - position)
        call(loop.kernel, room, count)
        position += count


@internal
def _claim_tasks(address: int) -> bool:
    """Work until no task is unclaimed. True if this thread finished the stage."""
    job = record(address, JOB, 0)
    room = stack_words(job.most_operands)
    while True:
        index = fetch_add(address + _CLAIMED, 1)
        if index >= job.task_count:
            return False
        _run_task(record(job.tasks, TASK, index), pointer(job.buffers, int64), room)
        if fetch_add(address + _UNFINISHED, -1) == 1:
            return True


@internal
def _leave(address: int) -> None:
    if fetch_add(address + _USERS, -1) == 1:
        _free_lock(record(address, JOB, 0).done)
        _free(address)


def _help(address: int) -> None:
    if _claim_tasks(address):
        _release(record(address, JOB, 0).done)
    _leave(address)


@internal
def _run_threaded(program: Any, stage: Any, buffers: int, threads: int) -> bool:
    """False, with nothing done, if there is no memory for the job."""
    # On the heap, because a helper may first look at it after this call has returned.
    address = _allocate(_JOB_SIZE)
    done = _new_lock() if address else 0
    if not done:
        _free(address)
        return False
    job = record(address, JOB, 0)
    job.claimed, job.unfinished, job.users, job.done = 0, stage.task_count, threads, done
    job.tasks, job.task_count = stage.tasks, stage.task_count
    job.buffers, job.most_operands = buffers, program.most_operands
    _acquire(done, 1)
    for _ in range(threads - 1):
        if _start_thread(program.helper, address) == -1:
            _leave(address)
    if not _claim_tasks(address):
        _acquire(done, 1)
    _release(done)
    _leave(address)
    return True


def _run(address: int, arguments: int) -> int:
    """Run a step, given the buffers' addresses followed by the lengths of all their axes.

    On failure it writes nothing, sets a Python exception and returns 1. The caller holds the GIL.
    """
    program, given = record(address, PROGRAM, 0), pointer(arguments, int64)
    for i in range(program.length_count):
        if given[program.buffer_count + i] != pointer(program.lengths, int64)[i]:
            call_python(program.complain, WRONG_SHAPE, arguments)
            return 1
    workspace = _allocate(program.preset_size + program.scratch_size)
    if not workspace:
        call_python(program.complain, NO_MEMORY, arguments)
        return 1
    copy_bytes(workspace, program.preset, program.preset_size)
    table = stack_words(2 + program.buffer_count) + 16
    copy_bytes(table, arguments, 8 * program.buffer_count)
    buffers = pointer(table, int64)
    buffers[-1], buffers[-2] = workspace, workspace + program.preset_size  # PRESET, SCRATCH
    room = stack_words(program.most_operands)

    for number in range(program.stage_count):
        if number == program.stage_count - 1:
            for i in range(program.flag_count):
                flag = record(program.flags, OPERAND, i)
                if not pointer(buffers[flag.buffer] + flag.offset, uint8)[0]:
                    _free(workspace)
                    call_python(program.complain, i, arguments)
                    return 1
        stage = record(program.stages, STAGE, number)
        threads = min(stage.most_threads, pointer(program.thread_limit, int64)[0])
        if threads < 2 or not _run_threaded(program, stage, table, threads):
            for i in range(stage.task_count):
                _run_task(record(stage.tasks, TASK, i), buffers, room)
    _free(workspace)
    return 0


@cache
def compiled_run() -> Any:
    return c_function(_run, "int64(int64, int64)")


@cache
def compiled_helper() -> Any:
    return c_function(_help, "void(int64)")
