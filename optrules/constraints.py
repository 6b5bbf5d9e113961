"""Constraints: wrappers that project the new value of a parameter."""

import pytensor.tensor as pt

from optrules.core.kinds import Axis, Limit, Selector
from optrules.core.rules import wrapper
from optrules.core.state import State
from optrules.core.tracing import Inner
from optrules.graph import Tensor
from optrules.graph.norms import norm, shrink_to


@wrapper
def max_norm(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    limit: Limit,
    axis: Axis = None,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """After each step, scale slices whose norm is above `limit` down to it.

    The norm runs over `axis`: by default axis 0 of a matrix, and all but axis 0 of a larger
    tensor. Vectors and scalars are left alone unless `only` selects them.
    """

    def constrained(p: Tensor, step: Tensor) -> Tensor:
        if 0 in p.type.shape or (p.ndim < 2 and only is None):
            return step
        new = p + step
        size = norm(new, axes=_norm_axes(p, axis))
        (shrunk,) = shrink_to([new], size, limit)
        return pt.switch(size.exceeds(limit), shrunk - p, step)

    return [constrained(p, step) for p, step in zip(params, inner(grads), strict=True)]


def _norm_axes(p: Tensor, axis: int | tuple[int, ...] | None) -> tuple[int, ...] | None:
    if axis is None:
        return None if p.ndim < 2 else (0,) if p.ndim == 2 else tuple(range(1, p.ndim))
    axes = (axis,) if isinstance(axis, int) else axis
    distinct = {each % p.ndim for each in axes if -p.ndim <= each < p.ndim}
    if len(distinct) != len(axes):
        raise ValueError(
            f"axis={axis} does not fit parameter {p.name}, which has shape {p.type.shape}. "
            "Name each axis once, or choose parameters with only= or exclude=."
        )
    return tuple(sorted(distinct))
