"""Frozen parameters."""

from optrules.toolkit import Inner, Selector, State, Tensor, wrapper


@wrapper(freezes=True)
def freeze(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Hold parameters still. No wrapper, inside or outside, sees them or keeps state for them."""
    raise AssertionError("Frozen parameters are taken out before the stack is traced.")
