"""Finds arrays that share memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds


def overlapping(arrays: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The positions of each pair of NumPy arrays with an element in common. It reads none."""
    spans = [(*byte_bounds(x), i) for i, x in enumerate(arrays) if isinstance(x, np.ndarray)]
    reaching: list[tuple[int, int]] = []  # The ends and positions of arrays that started earlier.
    for start, end, j in sorted(spans):
        reaching = [(earlier_end, i) for earlier_end, i in reaching if earlier_end > start]
        for _, i in reaching:
            if np.shares_memory(arrays[i], arrays[j]):
                yield min(i, j), max(i, j)
        reaching.append((end, j))
