"""Pieces of mathematics that several rules share."""

from typing import TYPE_CHECKING

import pytensor.tensor as pt

from optrules.graph import Scalar, Tensor

if TYPE_CHECKING:
    from optrules.state.access import State

_ALMOST_ZERO = 1e-30


def total_weight(decay: Scalar, t: Scalar) -> Tensor:
    """1 - decay**t, the weight that a moving average from zero has gathered after t steps."""
    # Unlike the subtraction, this keeps its digits in JAX mode's float32.
    return -pt.expm1(t * pt.log(pt.maximum(decay, _ALMOST_ZERO)))


def root(
    square: Tensor, epsilon: Scalar, epsilon_in_root: bool = False, weight: Tensor | None = None
) -> Tensor:
    """√(square + ε) with `epsilon_in_root`, or else √square + ε.

    With a `weight`, square / weight stands for square. That ratio may overflow, so is not formed.
    """
    if weight is None:
        return pt.sqrt(square + epsilon) if epsilon_in_root else pt.sqrt(square) + epsilon
    scale = pt.reciprocal(pt.sqrt(weight))
    if epsilon_in_root:
        return pt.sqrt(square + epsilon * weight) * scale
    return pt.sqrt(square) * scale + epsilon


def with_momentum(step: Tensor, state: "State", beta: Scalar, nesterov: bool) -> Tensor:
    """b ← beta·b + step, in `state.velocity`. Returns b, or step + beta·b with `nesterov`."""
    if beta == 0:  # Only the number 0. A symbolic beta may change, so it keeps its state.
        return step
    state.velocity = beta * state.velocity + step
    return step + beta * state.velocity if nesterov else state.velocity


def descent(
    direction: Tensor,
    rate: Scalar,
    state: "State",
    beta: Scalar,
    nesterov: bool,
    as_torch: bool | None,
) -> Tensor:
    """The step −rate·direction, with momentum.

    That is `with_momentum` of the step. With `as_torch`, it is of the direction, and is held in
    `state.momentum_buffer`, so that a change of rate reaches all of it at once.
    """
    if not as_torch or beta == 0:
        return with_momentum(-rate * direction, state, beta, nesterov)
    total = state.momentum_buffer = beta * state.momentum_buffer + direction
    return -rate * (direction + beta * total if nesterov else total)
