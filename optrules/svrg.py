"""Stochastic variance-reduced gradients."""

import math
from typing import Any

import pytensor.tensor as pt

from optrules.sgd import sgd
from optrules.toolkit import (
    Inner,
    Numeric,
    Objective,
    State,
    Tensor,
    edit_state,
    is_finite,
    wrapper,
)


@wrapper(default_rule=sgd, runs_first=1, one_process=True)
def svrg(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    objective: Objective,
) -> list[Tensor]:
    """SVRG (Johnson and Zhang, 2013). It wraps a rule, or is called as one and wraps `sgd`.

    The rule gets g(θ) - g(θ̃) + μ, with both gradients on the same batch and random draws.
    `svrg.snapshot` sets θ̃ and μ, the full-data gradient there. Until then the rule gets g(θ).
    Wherever it is in a stack, it runs before every wrapper but `sam`.
    """
    if inner.steps_rows:
        raise ValueError("svrg's μ reaches every row at every step, so it cannot hold sparse_rows.")
    ready = state.seen > 0
    anchored = objective.grads_at([pt.switch(ready, state[p].anchor, p) for p in params])
    triples = zip(params, grads, anchored, strict=True)
    return inner([pt.switch(ready, g - old + state[p].mean, g) for p, g, old in triples])


def snapshot(loss_or_grads: object, updates: object, weight: Any = 1) -> dict[Tensor, Tensor]:
    """Updates for a function that you call on each minibatch of the data, between steps.

    They set θ̃ = θ and make μ the mean gradient of the calls since θ last moved, each counting by
    `weight`, such as its number of rows. A gradient that is not finite is left out. `updates` are
    those of the training step.
    """
    positive = Numeric("a finite number above 0", lambda x: 0 < x < math.inf)
    weight = positive.clean(weight, "snapshot's weight")

    def add_batch(params: list[Tensor], grads: list[Tensor], state: State) -> None:
        usable = pt.stack([is_finite(g).all() for g in grads]).all() & pt.gt(weight, 0)
        moved = pt.stack([pt.neq(p, state[p].anchor).any() for p in params]).any()
        state.seen = pt.switch(usable, pt.switch(moved, 0, state.seen) + weight, state.seen)
        share = weight / pt.switch(usable, state.seen, 1)
        for p, g in zip(params, grads, strict=True):
            own = state[p]
            own.anchor = pt.switch(usable, p, own.anchor)
            own.mean = pt.switch(usable, (1 - share) * own.mean + share * g, own.mean)

    return edit_state(updates, svrg, loss_or_grads, add_batch)


svrg.snapshot = snapshot


def _WithSnapshot(_: object) -> object:
    """An earlier release's pickle of `svrg` alone names this first."""
    return svrg
