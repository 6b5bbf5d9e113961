"""Native code that shares a stage's tasks between the caller and sleeping helper threads.

The caller works too, and waits only for tasks that a helper has claimed, never for a helper that
the system has yet to schedule. So a core that is busy with something else costs little.
"""

from functools import cache

from optrules.cpu import system
from optrules.cpu.native import compiled
from optrules.cpu.primitives import (
    INT64,
    exchange,
    fetch_add,
    pointer,
    record,
    smaller,
    stack_words,
)
from optrules.cpu.tables import (
    HELPER,
    JOB,
    POOL,
    PROGRAM,
    STAGE,
    TASK,
)
from optrules.cpu.task_runner import run_task

_UNFINISHED, _USERS, _CLAIMS = 0, 8, JOB.itemsize
_TASK_SIZE = TASK.itemsize
_CLAIMED, _READY, _HELPER_SIZE = 8, 16, HELPER.itemsize
# About as long as a task takes. Sleeping sooner would hand this core to a spinning BLAS thread.
_TRIES_BEFORE_SLEEP = 5000
_CLAIMS_PER_THREAD = 64  # Past that, tasks go in batches. A claim costs as much as a small task.


def run_stage(of_program: int, number: int, buffers: int, room: int) -> None:
    """`room` is for a kernel's table."""
    program = record(of_program, PROGRAM, 0)
    stage = record(program.stages, STAGE, number)
    threads = smaller(stage.most_threads, record(program.pool, POOL, 0).limit)
    # On the heap, because a helper may first look at it after this call has returned.
    address = system.allocate(_CLAIMS + 8 * threads) if threads > 1 else 0
    done = system.new_lock() if address else 0
    if not done:
        if address:
            system.free(address)
        for i in range(stage.task_count):
            run_task(stage.tasks + i * _TASK_SIZE, buffers, room)
        return

    job = record(address, JOB, 0)
    job.unfinished, job.users, job.threads, job.done = stage.task_count, threads, threads, done
    job.tasks, job.task_count = stage.tasks, stage.task_count
    job.buffers, job.room_words = buffers, program.room_words
    for share in range(threads):
        pointer(address + _CLAIMS, INT64)[share] = 0
    system.acquire(done, 1)
    for share in range(1, threads):
        _offer(program.pool, program.helper_main, share, address)
    if not _claim_tasks(address, 0):
        _wait(done)
    system.release(done)
    _leave(address)


def _offer(pool: int, main: int, share: int, job: int) -> None:
    """Put the job in a helper's mailbox, starting that helper if need be."""
    address = record(pool, POOL, 0).helpers + share * _HELPER_SIZE
    helper = record(address, HELPER, 0)
    # With no GIL, several callers can be here. One starts the helper, and the rest do without it.
    if not fetch_add(address + _READY, 0) and not exchange(address + _CLAIMED, 1):
        helper.wake, helper.share = system.new_lock(), share
        if helper.wake:
            system.acquire(helper.wake, 1)
            helper.thread = system.start_thread(main, address)
            exchange(address + _READY, helper.thread != -1)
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
def compiled_helper_main() -> int:
    return compiled(_helper_main)


def _claim_tasks(address: int, own: int) -> bool:
    """Work until no task is unclaimed. True if this thread finished the stage.

    Each thread starts on a share of its own, which its core may still hold in cache from the last
    step, and then takes what is left of the others'.
    """
    job = record(address, JOB, 0)
    room, finished = stack_words(job.room_words), 0
    batch = 1 + job.task_count // (_CLAIMS_PER_THREAD * job.threads)
    for turn in range(job.threads):
        share = (own + turn) % job.threads
        first = share * job.task_count // job.threads
        stop = (share + 1) * job.task_count // job.threads
        start = first + fetch_add(address + _CLAIMS + 8 * share, batch)
        while start < stop:
            for i in range(start, smaller(start + batch, stop)):
                run_task(job.tasks + i * _TASK_SIZE, job.buffers, room)
                finished += 1
            start = first + fetch_add(address + _CLAIMS + 8 * share, batch)
    return finished > 0 and fetch_add(address + _UNFINISHED, -finished) == finished


def _wait(lock: int) -> None:
    for _ in range(_TRIES_BEFORE_SLEEP):
        if system.acquire(lock, 0):
            return
    system.acquire(lock, 1)


def _leave(job: int) -> None:
    if fetch_add(job + _USERS, -1) == 1:
        system.free_lock(record(job, JOB, 0).done)
        system.free(job)
