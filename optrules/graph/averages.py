"""Pieces of mathematics that several rules share."""

import pytensor.tensor as pt

from optrules.graph import Tensor

_ALMOST_ZERO = 1e-30


def total_weight(decay: Tensor, t: Tensor) -> Tensor:
    """1 - decay**t, the weight that a moving average from zero has gathered after t steps."""
    # Unlike the subtraction, this keeps its digits in JAX mode's float32.
    return -pt.expm1(t * pt.log(pt.maximum(decay, _ALMOST_ZERO)))


def root(square: Tensor, epsilon: Tensor, epsilon_in_root: bool) -> Tensor:
    return pt.sqrt(square + epsilon) if epsilon_in_root else pt.sqrt(square) + epsilon
