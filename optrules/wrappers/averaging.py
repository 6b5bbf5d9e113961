"""Wrappers that average the parameters over steps."""

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Average,
    Count,
    Fraction,
    Inner,
    PositiveCount,
    PositiveInt,
    Selector,
    Share,
    State,
    Tensor,
    count_to,
    require_whole,
    wrapper,
)


@wrapper(alike=True, any_shape=True)
def ema(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    decay: Fraction = 0.999,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Keep a moving average of the parameters, for `averaged`. Training is not changed.

    a ← decay·a + (1 − decay)·θ after each step, from 0, and the average is a / (1 − decay^t). So it
    owes nothing to the initial values. Put it outermost, so that it sees the final θ.
    """
    require_whole(*params)
    steps = inner(grads, follow=True)
    for p, step in zip(params, steps, strict=True):
        # Each has its own weight, because the groups of a partition may step at different calls.
        state[p].declare(weight=np.array(0.0), average=Average("weight"))
        weight = state[p].weight = decay * state[p].weight + (1 - decay)
        state[p].average = state[p].average + (1 - decay) / weight * (p + step - state[p].average)
    return steps


@wrapper(alike=True)
def swa(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    start: Count = 0,
    every: PositiveCount = 1,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Stochastic weight averaging (Izmailov et al., 2018). Training is not changed.

    It keeps the plain mean of the parameters after steps start + every, start + 2·every and so on,
    for `averaged`. Statistics such as batch norm's must be worked out again for that mean.
    Each tensor counts its steps under this wrapper, so add it at a resume with no `start`.
    """
    require_whole(*params)
    steps = inner(grads, follow=True)
    for p, step in zip(params, steps, strict=True):
        own = state[p]
        own.declare(average=Average("count"), count=np.array(0.0), steps=np.array(0.0))
        own.steps = own.steps + 1
        since = own.steps - start
        due = (since > 0) & pt.eq(since, every * (since // every))
        own.count = own.count + due
        share = 1 / pt.maximum(own.count, 1)
        own.average = pt.switch(due, own.average + share * (p + step - own.average), own.average)
    return steps


@wrapper(alike=True)
def lookahead(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    every: PositiveCount = 5,
    alpha: Share = 0.5,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Lookahead (Zhang et al., 2019).

    After `every` steps, slow weights move the share `alpha` of the way to the parameters, which
    restart from there. `averaged` swaps the slow weights in.
    """
    require_whole(*params)

    def pulled_back(p: Tensor, step: Tensor) -> Tensor:
        own = state[p]
        count, last = count_to(every, own)
        own.declare(average=Average("weight"), weight=np.array(0.0))
        slow = pt.switch(count > 1, own.average, p)
        own.average = pt.switch(last, slow + alpha * (p + step - slow), slow)
        own.weight = 1
        return pt.switch(last, own.average - p, step)

    return list(map(pulled_back, params, inner(grads, follow=True)))


@wrapper(alike=True)
def local_average(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    models: PositiveInt,
    every: PositiveCount = None,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Step `models` copies of the parameters in turn, and average them after `every` steps.

    The parameters are the copy whose turn is next. `every` is `models` unless it is given. The
    copies share the rule's state.
    """
    require_whole(*params)

    def next_turn(p: Tensor, step: Tensor) -> Tensor:
        own, names = state[p], [f"copy{i}" for i in range(1, models)]
        # As arrays, so that `low_precision` leaves them exact.
        own.declare(**dict.fromkeys(names, np.broadcast_to(np.zeros((), p.dtype), p.type.shape)))
        count, last = count_to(models if every is None else every, own)
        queue = [*(pt.switch(count > 1, getattr(own, name), p) for name in names), p + step]
        mean = sum(queue[1:], queue[0]) * (1 / models)
        for name, copy in zip(names, queue[1:], strict=True):
            setattr(own, name, copy)
        return pt.switch(last, mean, queue[0]) - p

    return list(map(next_turn, params, inner(grads, follow=True)))
