"""Schedules: callables of k, the number of steps taken so far, for any numeric option."""

from typing import Any

import numpy as np

from optrules.core.kinds import Number, PositiveCount
from optrules.core.schedule import schedule as _schedule

__all__ = ["cosine"]


@_schedule
def cosine(k: Any, xp: Any, peak: Number, steps: PositiveCount, end: Number = 0) -> Any:
    """Half a cosine wave from `peak` at k = 0 to `end` at k = `steps`, and `end` after that."""
    weight = (1 + xp.cos(np.pi * xp.minimum(k / steps, 1))) / 2
    return weight * peak + (1 - weight) * end
