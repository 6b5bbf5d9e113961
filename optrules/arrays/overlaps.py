"""Refuses arrays that share memory, since one thread would write what another reads."""

import numpy as np

from optrules.arrays.views import SIZES, View
from optrules.cpu.libraries import array_at


def suspects(lows: np.ndarray, highs: np.ndarray, count: int) -> list[tuple[int, int]]:
    """The pairs of ranges that meet, in which the first is one of the first `count`."""
    order = np.argsort(lows[:count])
    starts, reach = lows[order], np.maximum.accumulate(highs[order])
    firsts, lasts = np.searchsorted(reach, lows, "right"), np.searchsorted(starts, highs)
    itself = np.arange(len(lows)) < count
    return [
        (int(i), int(j))
        for j in np.flatnonzero((lasts - firsts > itself) & (highs > lows))
        for i in order[firsts[j] : lasts[j]]
        if i < j
    ]


def refuse_sharing(first: View, second: View) -> None:
    # The arrays are never read, so their memory may be a device's.
    pair = [array_at(x.address, f"V{SIZES[x.dtype]}", x.shape, x.strides) for x in (first, second)]
    if np.shares_memory(pair[0], pair[1]):
        raise ValueError(
            f"{first.label} shares memory with {second.label[0].lower()}{second.label[1:]}. "
            "List each parameter once, and keep gradients apart from them."
        )


def refuse_repeated_elements(view: View) -> None:
    reach, strides = SIZES[view.dtype], view.layout or ()
    lengths = [n for n in view.shape if n > 1]
    for stride, length in sorted(zip(map(abs, strides), lengths, strict=False)):
        if stride < reach:
            raise ValueError(f"{view.label} has elements that share memory. Give it its own copy.")
        reach += stride * (length - 1)
