"""Finds arrays that share memory."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds


def overlapping(arrays: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """The positions of each pair of NumPy arrays with an element in common. It reads none."""
    found = [(*_extent(x), i) for i, x in enumerate(arrays) if isinstance(x, np.ndarray) and x.size]
    starts, ends, periods, widths, positions = np.array(sorted(found), "int64").reshape(-1, 5).T
    for n, stop in enumerate(np.atleast_1d(np.searchsorted(starts, ends))):
        if stop == n + 1:
            continue
        later, i = slice(n + 1, stop), int(positions[n])
        # Views such as a matrix's columns take turns within one period, and so never meet.
        gaps = (starts[later] - starts[n]) % periods[n]
        apart = (periods[later] == periods[n]) & (gaps >= widths[n])
        for j in positions[later][~(apart & (gaps + widths[later] <= periods[n]))].tolist():
            if np.shares_memory(arrays[i], arrays[j]):
                yield min(i, j), max(i, j)


def _extent(x: np.ndarray) -> tuple[int, int, int, int]:
    """Its first byte and its end, its longest stride, and the bytes that it spans within that."""
    axes = [(abs(stride), n) for stride, n in zip(x.strides, x.shape, strict=True) if n > 1]
    (start, end), (period, length) = byte_bounds(x), max(axes, default=(0, 1))
    return start, end, period or 1, end - start - period * (length - 1)
