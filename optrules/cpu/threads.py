"""The number of threads that a step may use, and the memory that their pool lives in."""

import os
from numbers import Integral

import numba
import numpy as np

from optrules.cpu.quota import cpu_quotas
from optrules.cpu.tables import HELPER, POOL

MOST_THREADS = 256


def _first_count() -> int:
    if "NUMBA_NUM_THREADS" in os.environ:
        return numba.config.NUMBA_NUM_THREADS
    return min([numba.config.NUMBA_NUM_THREADS, *cpu_quotas()])


_helpers = np.zeros(MOST_THREADS, HELPER)
# The driver reads this at each step, so a change reaches functions that are already compiled.
pool = np.array((_first_count(), _helpers.ctypes.data), POOL)

if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads, and starts its own when it needs them.
    os.register_at_fork(after_in_child=lambda: _helpers.fill(0))


def get_num_threads() -> int:
    """The most threads that a fused step uses."""
    return int(pool["limit"])


def set_num_threads(count: int) -> None:
    """Set the most threads that a fused step uses. Results do not depend on it.

    It starts as the `NUMBA_NUM_THREADS` environment variable, or else the number of usable cores
    within any container's CPU quota.
    """
    if isinstance(count, bool) or not isinstance(count, Integral):
        raise TypeError(f"count must be a whole number of threads, not {count!r}.")
    if count < 1:
        raise ValueError(f"count must be at least 1 thread, not {count}.")
    pool["limit"] = count
