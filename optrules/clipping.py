"""Clipping of gradients and steps. None of it makes an entry finite that was not."""

import pytensor.tensor as pt

from optrules.toolkit import (
    Axis,
    Inner,
    Limit,
    Metric,
    NonNegative,
    Selector,
    State,
    Tensor,
    is_finite,
    norm,
    require_whole,
    scale_to,
    shrink_to,
    slice_axes,
    wrapper,
)


@wrapper(alike=True, any_shape=True, ignores_zeros=True)
def clip(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    max_norm: Limit = 1.0,
) -> list[Tensor]:
    """Scale all gradients by min(1, max_norm / their joint norm) (Pascanu et al., 2013).

    An entry that is not finite is left out of the norm, and stays not finite for a guard to see.
    """
    size = norm(*grads)
    state.declare(grad_norm=Metric())
    state.grad_norm = size.value
    return inner(shrink_to(grads, size, max_norm), follow=True)


@wrapper(alike=True, ignores_zeros=True)
def clip_each(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    max_norm: Limit,
    axis: Axis = None,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Scale each gradient by min(1, max_norm / its norm), or each slice by its norm over `axis`."""

    def clipped(p: Tensor, g: Tensor) -> Tensor:
        axes = None if axis is None else slice_axes(p, axis)
        return shrink_to([g], norm(g, axes=axes), max_norm)[0]

    return inner(list(map(clipped, params, grads)))


@wrapper(alike=True, any_shape=True, ignores_zeros=True)
def clip_value(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    limit: Limit,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Bring each finite entry of the gradients into ±limit."""
    return inner([_within(g, limit) for g in grads])


@wrapper(alike=True, ignores_zeros=True)
def clip_update(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    limit: Limit,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Bring each finite entry of the rule's steps into ±limit."""
    return [_within(step, limit) for step in inner(grads)]


@wrapper(alike=True)
def clip_adaptive(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    ratio: Limit = 0.01,
    epsilon: NonNegative = 1e-3,
    axis: Axis = None,
    *,
    as_torch: bool | None = None,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Clip each unit's gradient to ratio·max(its weights' norm, epsilon) (Brock et al., 2021).

    The norms run over `axis`: by default all of a vector, axis 0 of a matrix, and all but axis 0
    of a larger tensor. With `as_torch`, which is the default in `optrules.torch`, a matrix's is
    axis 1.
    """

    def clipped(p: Tensor, g: Tensor) -> Tensor:
        axes = slice_axes(p, axis, as_torch)
        require_whole(p, axes=axes)
        limit = ratio * pt.maximum(norm(p, axes=axes).value, epsilon)
        return shrink_to([g], norm(g, axes=axes), limit)[0]

    return inner(list(map(clipped, params, grads)))


@wrapper(alike=True, ignores_zeros=True)
def normalize(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Scale each gradient to norm 1. One whose norm is 0 stays as it is."""

    def normalized(g: Tensor) -> Tensor:
        size = norm(g)
        return scale_to([g], size, 1, size.root > 0)[0]

    return inner(list(map(normalized, grads)))


def _within(x: Tensor, limit: Tensor) -> Tensor:
    return pt.switch(is_finite(x) & (abs(x) > limit), pt.sign(x) * limit, x)
