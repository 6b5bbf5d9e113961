"""Wrappers that scale gradients, steps or the learning rate."""

import math
from typing import Annotated, Any

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Fraction,
    Inner,
    NonNegative,
    Numeric,
    PerParameter,
    PositiveCount,
    Selector,
    State,
    Tensor,
    is_finite,
    wrapper,
)

_Finite = Annotated[Any, Numeric("a finite number", math.isfinite)]


@wrapper(alike=True, any_shape=True, ignores_zeros=True)
def scale_gradient(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    factor: _Finite,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Multiply the gradients by `factor`. With −1, the rule climbs instead of descending."""
    return inner([factor * g for g in grads])


@wrapper(alike=True, any_shape=True, ignores_zeros=True)
def scale_update(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    factor: NonNegative,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Multiply the rule's steps by `factor`."""
    return [factor * step for step in inner(grads)]


@wrapper(alike=True, any_shape=True, ignores_zeros=True)
def scale_rate(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    factors: PerParameter,
) -> list[Tensor]:
    """Multiply each parameter's learning rate by a factor of its own, as in layer-wise decay.

    `factors` maps selectors to numbers. A parameter gets the first that matches it, or else 1. It
    can also be a function from the shared variable to its number. The schedule is kept, and
    decoupled weight decay follows the scaled rate.
    """
    return inner(grads, rate_factor=factors)


@wrapper(alike=True, ignores_zeros=True)
def plateau(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    factor: Fraction = 0.5,
    patience: PositiveCount = 10,
    window: PositiveCount = 100,
    threshold: NonNegative = 1e-4,
    min_scale: NonNegative = 0,
    *,
    loss: Tensor,
) -> list[Tensor]:
    """Multiply the learning rate by `factor` when the loss stops falling.

    The loss is averaged over windows of `window` steps. The rate drops after `patience` windows in
    a row that fail to beat the best by `threshold`, relative to their mean. It never drops below
    `min_scale` times the rule's own. A loss that is not finite is left out. For a rule with no
    `learning_rate`, it scales the steps.
    """
    state.declare(scale=1, best=np.inf, count=np.array(0, "int64"), stale=np.array(0, "int64"))
    usable = is_finite(loss)
    total, count = state.total + pt.switch(usable, loss, 0), state.count + usable
    full, mean = count >= window, total / pt.maximum(count, 1)
    better = full & (state.best - mean > threshold * abs(mean))
    stale = pt.switch(better, 0, state.stale + full)
    drop = stale >= patience
    state.scale = pt.switch(drop, pt.maximum(state.scale * factor, min_scale), state.scale)
    state.best, state.stale = pt.switch(better, mean, state.best), pt.switch(drop, 0, stale)
    state.total, state.count = pt.switch(full, 0, total), pt.switch(full, 0, count)
    return inner(grads, follow=True, rate_factor=state.scale)
