"""Cautious steps."""

import pytensor.tensor as pt

from optrules.toolkit import Inner, Positive, Selector, State, Tensor, wrapper


@wrapper(alike=True)
def cautious(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    min_share: Positive = 1e-3,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Keep only the entries of a step that go downhill (Liang et al., 2024).

        mask = 1 where the rule's step u and its gradient have opposite signs, or else 0
        Δ = u·mask / max(mean(mask), min_share), with the mean over each tensor

    The gradient is the one that the rule used, so around `accumulate` it is the mean. Put
    `weight_decay` outside, so that the decay is not masked.
    """

    def masked(step: Tensor, g: Tensor) -> Tensor:
        uphill = pt.sign(step) * pt.sign(g) >= 0
        share = (~uphill).sum() / pt.maximum(step.size, 1)
        return pt.switch(uphill, 0, step) * (1 / pt.maximum(share, min_share))

    steps = inner(grads)
    return list(map(masked, steps, steps.gradients))
