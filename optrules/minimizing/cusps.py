"""Finds where a residual's slope is all but infinite, as that of √w is just above 0."""

from collections.abc import Callable

import numpy as np


def cusps(jacobian: np.ndarray) -> list[int]:
    """The columns that may have one: a few entries stand far above all the others."""
    shares = abs(jacobian) / abs(jacobian).max(axis=0)
    next_largest = np.where(shares < 0.5, shares, 0).max(axis=0)
    return np.flatnonzero((next_largest > 0) & (next_largest < 0.25)).tolist()


def lasting(column: np.ndarray, chord: Callable[[float], np.ndarray], noise: float) -> np.ndarray:
    """The slopes if they last for one standard error, or else the chord over one that does."""
    for share in [0.5] + [0.9] * 20:
        slope = float(np.linalg.norm(column))
        if not 0 < np.linalg.norm(wider := chord(noise / slope)) < share * slope:
            break
        column = wider
    return column
