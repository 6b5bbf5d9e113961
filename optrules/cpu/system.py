"""Memory, locks, threads and Python calls for native code, through CPython's portable functions."""

import ctypes
import sys
from ctypes import pythonapi

from optrules.cpu.primitives import INT64, c_function, pointer, stack_words

# None of these needs the GIL.
allocate, free = c_function(pythonapi.PyMem_RawMalloc), c_function(pythonapi.PyMem_RawFree)
copy_bytes = c_function(ctypes.memmove)
start_thread = c_function(pythonapi.PyThread_start_new_thread, 8 * ctypes.sizeof(ctypes.c_ulong))
new_lock = c_function(pythonapi.PyThread_allocate_lock)
free_lock = c_function(pythonapi.PyThread_free_lock)
acquire = c_function(pythonapi.PyThread_acquire_lock, 32)
release = c_function(pythonapi.PyThread_release_lock)

get_item, set_item = c_function(pythonapi.PyList_GetItem), c_function(pythonapi.PyList_SetItem)
next_in_dict = c_function(pythonapi.PyDict_Next, 32)
is_subtype = c_function(pythonapi.PyType_IsSubtype, 32)
keep, _drop = c_function(pythonapi.Py_IncRef), c_function(pythonapi.Py_DecRef)
_integer, _call = map(c_function, (pythonapi.PyLong_FromLongLong, pythonapi.PyObject_Vectorcall))

TYPE = object.__basicsize__ // 8 - 1  # The word at which an object has its type.
_ITEMS = object.__basicsize__ + 8  # A list has its length, and then the address of its items.
_MASK_WORDS = 16


def items_of(objects: list[object]) -> int:
    """The address of a list's table of objects."""
    assert isinstance(objects, list)
    return ctypes.c_size_t.from_address(id(objects) + _ITEMS).value


def call_python(function: int, first: int, second: int) -> bool:
    """Call the object at an address with two ints. Returns whether it raised, which stays set."""
    table = stack_words(2)
    args = pointer(table, INT64)
    args[0], args[1] = _integer(first), _integer(second)
    result = _call(function, table, 2, 0) if args[0] and args[1] else 0
    _drop(result)
    _drop(args[0])
    _drop(args[1])
    return not result


def _keep_off_this_core(thread: int) -> None:
    """Move a live thread to the caller's other cores.

    After a matrix product, BLAS threads spin on those cores for a while. Linux takes them for busy
    and queues a new thread behind the caller, where it is of no help.
    """
    mask, core = stack_words(_MASK_WORDS), _current_core()
    if core >= 0 and core < 64 * _MASK_WORDS and _get_cores(0, 8 * _MASK_WORDS, mask) == 0:
        pointer(mask, INT64)[core // 64] &= ~(1 << core % 64)
        _set_cores(thread, 8 * _MASK_WORDS, mask)


def _leave_to_the_system(thread: int) -> None:
    return


keep_off_this_core = _leave_to_the_system
if sys.platform == "linux":
    _libc, keep_off_this_core = ctypes.CDLL(None), _keep_off_this_core
    _current_core = c_function(_libc.sched_getcpu, 32)
    _get_cores = c_function(_libc.sched_getaffinity, 32)
    _set_cores = c_function(_libc.pthread_setaffinity_np)
