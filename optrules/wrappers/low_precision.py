"""Moments in half the memory."""

from optrules.toolkit import Bfloat16, Inner, Selector, State, Tensor, wrapper


@wrapper(alike=True, ignores_zeros=True)
def low_precision(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Keep the moments of the rule, and of any wrapper inside, in bfloat16.

    Arithmetic is in the parameter's dtype. Each store rounds up or down at random, so that it is
    right on average and an average with β = 0.999 still follows its input (Zamirai et al., 2020).
    The draws depend only on the step count, the slot's name and the element's position.

    Scalars, `soap`'s matrices and the averages that `averaged` swaps in keep their precision.
    Checkpoints show the moments as float32. PyTorch mode does not have this wrapper.
    """
    return inner(grads, codec=Bfloat16())
