"""Gradient accumulation."""

from typing import Literal

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import Inner, PositiveCount, State, Tensor, count_to, require_whole, wrapper


@wrapper(alike=True, any_shape=True, changes_loss=True)
def accumulate(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    every: PositiveCount,
    average: Literal["gradients", "steps"] = "gradients",
) -> list[Tensor]:
    """Move the parameters once in `every` calls.

    With "gradients", the rule runs only then, on the mean gradient and the mean loss. On other
    calls its state, its decay, the step count and all schedules stand still. With "steps", it runs
    at every call, and its mean step is applied. A parameter moves if it had a gradient in any of
    the calls, and the others count as zeros in its mean.
    """
    require_whole(*params)
    count, ready = count_to(every, state)
    due = []
    for own in (state[p] for p in params):
        own.declare(count=np.array(0, "int64"))
        due.append(ready & (own.count > 0))
        own.count = pt.switch(ready, 0, own.count + 1)

    def mean(state: State, value: Tensor) -> Tensor:
        total = getattr(state, average) + value  # Two names, so no checkpoint mixes them up.
        setattr(state, average, pt.switch(ready, 0, total))
        return total * (1 / count)

    if average == "gradients":
        if inner.steps_rows:
            raise ValueError(
                "accumulate cannot hold gradients for sparse_rows, which would step only the last "
                'call\'s rows. Use average="steps", or keep the table apart with partition.'
            )
        loss = None if inner.loss is None else mean(state, inner.loss)
        means = [mean(state[p], g) for p, g in zip(params, grads, strict=True)]
        inner.include(due)
        return inner(means, when=ready, loss=loss)
    steps = zip(params, inner(grads, follow=True), strict=True)
    inner.include(due)
    inner.moves_only(ready)
    return [pt.switch(ready, mean(state[p], step), pt.zeros_like(p)) for p, step in steps]
