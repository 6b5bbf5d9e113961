"""Pieces of mathematics that several rules share."""

from typing import Any

import pytensor.tensor as pt

from optrules.graph import Tensor

_ALMOST_ZERO = 1e-30


def total_weight(decay: Tensor, t: Tensor) -> Tensor:
    """1 - decay**t, the weight that a moving average from zero has gathered after t steps."""
    # Unlike the subtraction, this keeps its digits in JAX mode's float32.
    return -pt.expm1(t * pt.log(pt.maximum(decay, _ALMOST_ZERO)))


def root(square: Tensor, epsilon: Tensor, epsilon_in_root: bool) -> Tensor:
    """√(square + ε) with `epsilon_in_root`, or else √square + ε."""
    return pt.sqrt(square + epsilon) if epsilon_in_root else pt.sqrt(square) + epsilon


def with_momentum(step: Tensor, state: Any, beta: Tensor, nesterov: bool) -> Tensor:
    """b ← beta·b + step, in `state.velocity`. Returns b, or step + beta·b with `nesterov`."""
    if beta == 0:  # Only the number 0. A symbolic beta may change, so it keeps its state.
        return step
    state.velocity = beta * state.velocity + step
    return step + beta * state.velocity if nesterov else state.velocity
