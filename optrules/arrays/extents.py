"""Checks where a step's gradients lie, in one native loop.

A large step leaves nothing in the processor's caches, and each NumPy call would then be slow.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from optrules.arrays.views import SIZES, View
from optrules.cpu.native import compiled
from optrules.cpu.primitives import INT64, pointer, record

# A gradient's bytes, from its address. Then a parameter's, in the order of their starts, with the
# furthest that any has reached so far.
_ROW = np.dtype([(x, "int64") for x in ("low", "high", "misalignment", "start", "reach")])


class Extents:
    """`views` and `addresses` have the parameters and then the gradients, which may move."""

    def __init__(self, views: list[View], addresses: np.ndarray) -> None:
        self._count = count = len(views) // 2
        self._rows = rows = np.empty(count, _ROW)
        lows, highs = np.array([(x.low, x.high) for x in views]).T
        rows["low"], rows["high"] = lows[count:], highs[count:]
        rows["misalignment"] = [SIZES[x.dtype] - 1 for x in views[count:]]
        starts, ends = (addresses[:count] + x[:count] for x in (lows, highs))
        order = np.argsort(starts)
        rows["start"], rows["reach"] = starts[order], np.maximum.accumulate(ends[order])
        # A view of freed storage has its offset for an address, which is far below any real one.
        self._floor = int(starts[ends > starts].min(initial=rows.ctypes.data)) // 2
        self._addresses, self._found = addresses[count:], (ctypes.c_int64 * count)()
        self._tables = rows.ctypes.data, self._addresses.ctypes.data, ctypes.addressof(self._found)

    def suspects(self) -> list[int]:
        """The gradients that are misaligned, may have no memory, or may meet a parameter."""
        return self._found[: _compiled_search()(*self._tables, self._count, self._floor)]


def _search(rows: int, addresses: int, found: int, count: int, floor: int) -> int:
    total = 0
    for i in range(count):
        own, address = record(rows, _ROW, i), pointer(addresses, INT64)[i]
        last, left = 0, count  # It narrows to the last parameter that starts before this ends.
        while left > 1:
            last += left // 2 * (record(rows, _ROW, last + left // 2).start < address + own.high)
            left -= left // 2
        near = record(rows, _ROW, last)
        meets = near.start < address + own.high and near.reach > address + own.low
        if own.high and (meets or address < floor or address & own.misalignment):
            pointer(found, INT64)[total] = i
            total += 1
    return total


@cache
def _compiled_search() -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 6)(compiled(_search))
