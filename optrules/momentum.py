"""Momentum on the steps of any rule."""

from optrules.core.inner import Inner
from optrules.core.kinds import Fraction, Selector
from optrules.core.rules import wrapper
from optrules.core.state import State
from optrules.graph import Tensor


def with_momentum(step: Tensor, state: State, beta: Tensor, nesterov: bool) -> Tensor:
    if beta == 0:  # Only the number 0. A symbolic beta may change, so it keeps its state.
        return step
    state.velocity = beta * state.velocity + step
    return step + beta * state.velocity if nesterov else state.velocity


@wrapper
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
