"""Momentum on the steps of any rule."""

from optrules.toolkit import Fraction, Inner, Selector, State, Tensor, with_momentum, wrapper


@wrapper(alike=True, any_shape=True)
def momentum(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    beta: Fraction = 0.9,
    nesterov: bool = False,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Add momentum to the rule's step u.

    b ← beta·b + u;  Δ = b, or u + beta·b with `nesterov`.
    """
    steps = zip(params, inner(grads), strict=True)
    return [with_momentum(step, state[p], beta, nesterov) for p, step in steps]
