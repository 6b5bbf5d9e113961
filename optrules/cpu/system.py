"""Memory, locks and threads for native code, through CPython's portable wrappers.

None of these needs the GIL.
"""

import sys

from numba import int32, int64, types

from optrules.cpu.compiling import internal
from optrules.cpu.intrinsics import pointer, stack_words

_extern = types.ExternalFunction
allocate = _extern("PyMem_RawMalloc", int64(int64))
free = _extern("PyMem_RawFree", types.void(int64))
start_thread = _extern("PyThread_start_new_thread", int64(int64, int64))
new_lock = _extern("PyThread_allocate_lock", int64())
free_lock = _extern("PyThread_free_lock", types.void(int64))
acquire = _extern("PyThread_acquire_lock", int32(int64, int32))
release = _extern("PyThread_release_lock", types.void(int64))

_current_core = _extern("sched_getcpu", int32())
_get_cores = _extern("sched_getaffinity", int32(int32, int64, int64))
_set_cores = _extern("pthread_setaffinity_np", int32(int64, int64, int64))
_MASK_WORDS = 16
_LINUX = sys.platform == "linux"


@internal
def keep_off_this_core(thread: int) -> None:
    """Move a live thread to the caller's other cores.

    After a matrix product, BLAS threads spin on those cores for a while. Linux takes them for busy
    and queues a new thread behind the caller, where it is of no help.
    """
    if _LINUX:
        mask, core = stack_words(_MASK_WORDS), _current_core()
        if 0 <= core < 64 * _MASK_WORDS and _get_cores(0, 8 * _MASK_WORDS, mask) == 0:
            pointer(mask, int64)[core // 64] &= ~(1 << core % 64)
            _set_cores(thread, 8 * _MASK_WORDS, mask)
