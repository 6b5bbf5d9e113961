"""Advice to the C allocator. Page faults on a step's large arrays can double training's time."""

import ctypes
import math
import mmap
import os
import platform
from functools import cache

import numpy as np

from optrules.plan.dataflow import Dataflow

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_BY_ITSELF = 31 * 2**20
_SET_BY_THE_USER = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")
_HUGE_PAGE = 2**21
_kept = 0


def gradient_bytes(flow: Dataflow) -> int:
    read = [buffer for i, buffer in enumerate(flow.buffers) if i not in flow.written]
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in read)


def keep_between_steps(size: int) -> None:
    """Stop glibc from handing this many bytes back to the system after every step."""
    global _kept
    # glibc keeps up to twice the largest block that it has seen freed, so show it one, untouched.
    np.empty(min(4 * size, _MOST_BY_ITSELF), "uint8")
    is_ours = platform.libc_ver()[0] == "glibc" and not any(map(os.getenv, _SET_BY_THE_USER))
    if is_ours and size > max(_MOST_BY_ITSELF, _kept):
        mallopt, _kept = _libc().mallopt, size
        mallopt(_M_MMAP_THRESHOLD, _MOST_BY_ITSELF)  # Before version 2.35, it refuses more.
        mallopt(_M_MMAP_THRESHOLD, min(size, 2**31 - 1))
        mallopt(_M_TRIM_THRESHOLD, min(8 * size, 2**31 - 1))


def return_free_memory() -> None:
    """glibc often cannot reuse the room of a freed, aligned block, and keeps its pages."""
    if platform.libc_ver()[0] == "glibc":
        _libc().malloc_trim(0)


def use_huge_pages(address: int, size: int) -> None:
    """For memory that is about to be written for the first time. Only Linux has the advice."""
    if size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = address + -address % mmap.PAGESIZE
        length = ctypes.c_size_t(address + size - start)
        _libc().madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
