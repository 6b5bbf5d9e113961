"""The number of threads that a step may use."""

from numbers import Integral

import numba
import numpy as np

# The driver reads this at each step, so a change reaches functions that are already compiled.
limit = np.array(numba.config.NUMBA_NUM_THREADS, "int64")


def get_num_threads() -> int:
    """The most threads that a fused step uses."""
    return int(limit)


def set_num_threads(count: int) -> None:
    """Set the most threads that a fused step uses. Results do not depend on it.

    It starts as the `NUMBA_NUM_THREADS` environment variable, or the number of usable cores.
    """
    if isinstance(count, bool) or not isinstance(count, Integral):
        raise TypeError(f"count must be a whole number of threads, not {count!r}.")
    if count < 1:
        raise ValueError(f"count must be at least 1 thread, not {count}.")
    limit[()] = count
