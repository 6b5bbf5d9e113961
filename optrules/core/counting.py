"""For wrappers that act once in so many calls."""

import numpy as np
import pytensor.tensor as pt

from optrules.core.state import State
from optrules.graph import Tensor


def count_to(every: Tensor, state: State) -> tuple[Tensor, Tensor]:
    """This call's place in its cycle, from 1, and whether it ends the cycle."""
    state.declare(count=np.array(0, "int64"))
    count = state.count + 1
    last = count >= every
    state.count = pt.switch(last, 0, count)
    return count, last
