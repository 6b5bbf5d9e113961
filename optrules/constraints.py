"""Constraints: wrappers that project the new value of a parameter.

A value that already satisfies its constraint keeps every bit.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    AnyFunction,
    Axis,
    Inner,
    Limit,
    NumberOrArray,
    Selector,
    State,
    Tensor,
    conformed,
    is_finite,
    norm,
    require_whole,
    scale_to,
    settle,
    shrink_to,
    slice_axes,
    wrapper,
)


@wrapper(alike=True, projects=True)
def max_norm(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    limit: Limit,
    axis: Axis = None,
    *,
    as_torch: bool | None = None,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """After each step, scale slices whose norm is above `limit` down to it.

    The norm runs over `axis`: by default axis 0 of a matrix, and all but axis 0 of a larger
    tensor. With `as_torch`, which is the default in `optrules.torch`, a matrix's is axis 1. Vectors
    and scalars are left alone unless `only` selects them.
    """

    def constrained(p: Tensor, step: Tensor) -> Tensor:
        if 0 in p.type.shape or (p.ndim < 2 and only is None):
            return step
        require_whole(p, axes=(axes := slice_axes(p, axis, as_torch)))
        new = p + step
        size = norm(new, axes=axes)
        (shrunk,) = shrink_to([new], size, limit)
        return pt.switch(size.exceeds(limit), shrunk - p, step)

    return list(map(constrained, params, inner(grads)))


@wrapper(alike=True, projects=True)
def unit_norm(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    axis: Axis = -1,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """After each step, scale slices to norm 1 over `axis`. A slice of zeros stays so.

    Scalars are left alone.
    """

    def constrained(p: Tensor, step: Tensor) -> Tensor:
        require_whole(p, axes=(axes := slice_axes(p, axis)))
        new = p + step
        size = norm(new, axes=axes)
        off = (size.root > 0) & (abs(size.value - 1) > _rounding(p, axes))
        return pt.switch(off, scale_to([new], size, 1, off)[0] - p, step)

    return _for_rank(1, constrained, params, inner(grads), only)


@wrapper(alike=True, projects=True, bounds=("low", "high"))
def box(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    low: NumberOrArray,
    high: NumberOrArray,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """After each step, bring every entry into [low, high].

    Either may be infinite, or an array that broadcasts to each parameter's shape.
    """
    low, high = (np.array(x) if isinstance(x, tuple) else x for x in (low, high))
    for p, shape in (
        (p, x.shape) for p in params for x in (low, high) if isinstance(x, np.ndarray)
    ):
        own = state[p].shape_of_parameter
        if len(shape) > len(own) or any(
            a not in (1, b) for a, b in zip(shape[::-1], own[::-1], strict=False)
        ):
            raise ValueError(
                f"box has bounds of shape {shape}, but {p.name} has shape {own}. Choose its "
                "parameters with only=."
            )
    if all(isinstance(x, float | np.ndarray) for x in (low, high)) and np.any(low > high):
        raise ValueError(f"box's low must not be above its high, but {low} > {high}.")
    return [_into(p, step, low, high) for p, step in zip(params, inner(grads), strict=True)]


@wrapper(alike=True, projects=True, bounds=(0.0, math.inf))
def non_negative(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """After each step, set negative entries to 0."""
    return [_into(p, step, 0, np.inf) for p, step in zip(params, inner(grads), strict=True)]


@wrapper(projects=True)
def lower_triangular(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """After each step, zero what lies above the diagonal of the last two axes.

    Vectors and scalars are left alone.
    """

    def constrained(p: Tensor, step: Tensor) -> Tensor:
        require_whole(p, axes=(p.ndim - 2,))
        row, column = np.indices(p.type.shape[-2:], "int32", sparse=True)
        padding = (1,) * (p.ndim - 2)
        above = pt.constant(column.reshape(padding + column.shape)) > row.reshape(
            padding + row.shape
        )
        return pt.switch(above & pt.neq(p + step, 0), pt.zeros_like(p) - p, step)

    return _for_rank(2, constrained, params, inner(grads), only)


@wrapper(projects=True)
def simplex(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    axis: int = -1,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """After each step, move each slice along `axis` to the nearest that is ≥ 0 and sums to 1.

    That is max(x - τ, 0), for the τ that gives the sum (Held, Wolfe and Crowder, 1974). Scalars
    are left alone.
    """

    def constrained(p: Tensor, step: Tensor) -> Tensor:
        require_whole(p, axes=(axes := slice_axes(p, axis)))
        new = settle(p + step).astype("float64")
        off = (new < 0).any(axes, keepdims=True) | (
            abs(new.sum(axes, keepdims=True) - 1) > _rounding(p, axes)
        )
        x = new - new.max(
            axes, keepdims=True
        )  # Which changes only τ, and keeps large entries' digits.
        counts = np.arange(1.0, p.type.shape[axis] + 1).reshape(
            -1, *[1] * (p.ndim - 1 - axis % p.ndim)
        )
        tau = ((pt.cumsum(-pt.sort(-x, axis), axis) - 1) / counts).max(axes, keepdims=True)
        return pt.switch(off & is_finite(new), pt.maximum(x - tau, 0).astype(p.dtype) - p, step)

    return _for_rank(1, constrained, params, inner(grads), only)


@wrapper(projects=True)
def project(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    function: Annotated[Any, AnyFunction()],
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """After each step, replace each parameter θ by `function(θ)`, which must keep its shape."""
    steps = zip(params, inner(grads), strict=True)
    return [
        conformed(function(settle(p + u)), p, f"project's value for {p.name}") - p for p, u in steps
    ]


def _into(p: Tensor, step: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    new = p + step
    return pt.switch((new < low) | (new > high), pt.clip(new, low, high) - p, step)


def _for_rank(
    least: int,
    constrained: Callable[..., Tensor],
    params: list[Tensor],
    steps: list[Tensor],
    only: Selector,
) -> list[Tensor]:
    """Constrain the parameters that have at least that many axes. `only` must choose no others."""
    for p in params:
        if p.ndim < least and only is not None:
            raise ValueError(
                f"only= chooses {p.name}, which has {p.ndim} axes. This constraint needs {least}."
            )
    return [
        constrained(p, step) if p.ndim >= least and 0 not in p.type.shape else step
        for p, step in zip(params, steps, strict=True)
    ]


def _rounding(p: Tensor, axes: Any) -> float:
    """How far from 1 rounding can leave the sum or the norm of a projected slice."""
    length = math.prod(p.type.shape[axis] for axis in axes)
    return 2 * float(np.finfo(p.dtype).eps) + length * float(np.finfo("float64").eps)
