"""A search along a direction for a step that meets the strong Wolfe conditions."""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Fraction,
    Inner,
    Metric,
    Objective,
    PositiveInt,
    State,
    Tensor,
    is_finite,
    repeated,
    require_whole,
    wrapper,
)


class Found(NamedTuple):
    """The best point that was tried and the gradient there, as vectors, if it `moved` at all."""

    point: Tensor
    gradient: Tensor
    moved: Tensor


@wrapper(searches=True)
def line_search(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    c1: Fraction = 1e-4,
    c2: Fraction = 0.9,
    max_trials: PositiveInt = 30,
    *,
    objective: Objective,
) -> list[Tensor]:
    """Stretch or shorten the rule's step u until it meets the strong Wolfe conditions.

    The step is a·u, for a length a such that:

        f(θ + a·u) ≤ f(θ) + c1·a·g·u        |g(θ + a·u)·u| ≤ c2·|g·u|

    It starts at a = 1, doubles until it has a bracket, and narrows that by cubic interpolation. A
    trial whose loss or slope is not finite counts as too long. After `max_trials` it takes the
    lowest point that meets the first condition. If there is none, as when u points uphill, it takes
    no step.
    """
    require_whole(*params)
    direction = objective.vector(inner(grads, follow=True))
    found = wolfe(objective, objective.vector(params), direction, c1, c2, max_trials)
    count_failure(state, objective.scalar(found.moved))
    return objective.steps_to(found.point, params, found.moved)


def count_failure(state: State, moved: Tensor) -> None:
    """Let `metrics` show the calls at which a search gave up."""
    state.declare(failed_searches=Metric(np.array(0, "int64"), saved=False))
    state.failed_searches = state.failed_searches + ~moved


def wolfe(
    objective: Objective, start: Tensor, direction: Tensor, c1: Tensor, c2: Tensor, most: int
) -> Found:
    """Nocedal and Wright's algorithms 3.5 and 3.6, as one loop that starts from a length of 1.

    An end of the bracket is [length, loss, slope]. `best` is the end with the lowest loss, and
    `other` is of use once `closed`.
    """
    gradient = objective.vector(objective.grads, settled=True)
    origin = pt.stack([0.0, objective.loss.astype("float64"), (gradient * direction).sum()])
    rounding = np.finfo(objective.loss.dtype).eps * abs(origin[1])

    def trial(length: Tensor, best: Tensor, other: Tensor, closed: Tensor, kept: Tensor) -> Any:
        loss, *grads = objective.at(start + length * direction, objective.loss, *objective.grads)
        there = objective.vector(grads, settled=True)
        loss, slope = loss.astype("float64"), (there * direction).sum()
        tried = pt.stack([length, loss, slope])
        usable = is_finite(loss) & is_finite(slope) & (origin[2] < 0)
        good = usable & (loss <= origin[1] + c1 * length * origin[2]) & (loss < best[1])
        # Rounding can hide the fall of a step that is far too short.
        short = usable & (abs(loss - best[1]) <= 4 * rounding) & (slope < c2 * origin[2])
        passed = good & (slope * pt.switch(closed, other[0] - best[0], 1) >= 0)
        other = pt.switch(good, pt.switch(passed, best, other), tried)
        best, closed = pt.switch(good, tried, best), closed | passed | ~(good | short)
        hopeless = ~(origin[2] < 0) | closed & (abs((other[0] - best[0]) * origin[2]) <= rounding)
        values = {"best": best, "other": other, "closed": closed}
        values["length"] = pt.switch(closed, _between(best, other), 2 * length)
        values["kept"] = pt.switch(good, there, kept)
        return values, hopeless | good & (abs(slope) <= -c2 * origin[2])

    end = repeated(
        trial, most, length=1.0, best=origin, other=origin, closed=np.False_, kept=gradient
    )
    return Found(start + end["best"][0] * direction, end["kept"], end["best"][0] > 0)


def _between(best: Tensor, other: Tensor) -> Tensor:
    """The minimum of the cubic through both ends, kept away from each."""
    width, rise = other[0] - best[0], other[1] - best[1]
    near, far = best[2] * width, other[2] * width
    square, cube = 3 * rise - 2 * near - far, near + far - 2 * rise
    divisor = square + pt.sqrt(pt.maximum(square**2 - 3 * cube * near, 0))
    usable = is_finite(divisor) & (divisor > 0)
    share = pt.switch(usable, -near / pt.switch(usable, divisor, 1), 0.2)
    return best[0] + pt.clip(share, 0.05, 0.9) * width
