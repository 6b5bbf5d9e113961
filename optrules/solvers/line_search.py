"""A search along a direction for a step that meets the strong Wolfe conditions."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from optrules.toolkit import (
    Fraction,
    Inner,
    Objective,
    PositiveInt,
    State,
    Tensor,
    count_failure,
    require_whole,
    wrapper,
)

_NOISE = 256  # Times the loss's own rounding. Sums that cancel are that much less exact.


class Found(NamedTuple):
    """The best point that was tried, with its loss and gradient, if it `moved` at all."""

    point: Tensor
    loss: Tensor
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
    no step. Where rounding hides the fall of the loss, the second condition is enough (Hager and
    Zhang, 2005). Inside `box` or `non_negative`, the path bends along the bounds.
    """
    require_whole(*params)
    direction = objective.vector(inner(grads, follow=True))
    found = wolfe(objective, objective.vector(params), direction, c1, c2, max_trials)
    count_failure(state, objective.scalar(found.moved))
    return objective.steps_to(found.point, params, found.moved)


def wolfe(
    objective: Objective, start: Tensor, direction: Tensor, c1: Tensor, c2: Tensor, most: int
) -> Found:
    """Nocedal and Wright's algorithms 3.5 and 3.6, as one loop that starts from a length of 1.

    An end of the bracket is [length, loss, slope]. `best` is the end with the lowest loss, and
    `other` is of use once `closed`.
    """
    xp, gradient, bounds = objective.xp, objective.gradient, objective.bounds

    def point_at(length: Tensor) -> Tensor:
        straight = start + length * direction
        return xp.clip(straight, *bounds) if bounds else straight

    def heading(point: Tensor) -> Tensor:
        return xp.where(blocked(point, direction, bounds), 0, direction) if bounds else direction

    first_slope = (gradient * heading(start)).sum()
    if bounds:  # From outside them, the only step is the wrapper's own, which leads inside.
        first_slope = first_slope * ((bounds[0] <= start) & (start <= bounds[1])).all()
    origin = xp.stack([0.0, objective.loss.astype("float64"), first_slope])
    rounding = np.finfo(objective.loss.dtype).eps * abs(origin[1])

    def trial(
        length: Tensor, best: Tensor, other: Tensor, closed: Tensor, kept: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        point = point_at(length)
        loss, there = objective.loss_and_gradient_at(point)
        slope = (there * heading(point)).sum()
        tried = xp.stack([length, loss, slope])
        usable = (abs(loss) < np.inf) & (abs(slope) < np.inf) & (origin[2] < 0)
        expected = (gradient * (point - start)).sum() if bounds else length * origin[2]
        levelled = abs(slope) <= -c2 * origin[2]
        hidden = (
            usable & (abs(loss - origin[1]) <= _NOISE * rounding) & (-expected <= _NOISE * rounding)
        )
        fell = usable & (loss <= origin[1] + c1 * expected) & (loss < best[1])
        good = fell | hidden & levelled & (expected < 0)
        # Rounding can hide the fall of a step that is far too short, or the step itself.
        unmoved = usable & ~(abs(loss - origin[1]) + abs(slope - origin[2]) > 0)
        short = (hidden | unmoved) & ~fell & (slope < c2 * origin[2])
        passed = good & (slope * xp.where(closed, other[0] - best[0], 1) >= 0)
        other = xp.where(good, xp.where(passed, best, other), tried)
        best, closed = xp.where(good, tried, best), closed | passed | ~(good | short)
        width = abs((other[0] - best[0]) * origin[2])
        hopeless = ~(origin[2] < 0) | closed & (width <= rounding) & ~(hidden & (slope > 0))
        values = {"best": best, "other": other, "closed": closed}
        longer = xp.where(short & (slope < 0.999 * origin[2]), 64, 2) * length
        values["length"] = xp.where(closed, _between(xp, best, other), longer)
        values["kept"] = xp.where(good, there, kept)
        # Past a bend, the slope may jump over the second condition.
        bent = (abs(heading(point) - heading(start)) > 0).any() if bounds else np.False_
        return values, hopeless | good & (levelled | bent)

    end = objective.repeated(
        trial, most, length=1.0, best=origin, other=origin, closed=np.False_, kept=gradient
    )
    return Found(point_at(end["best"][0]), end["best"][1], end["kept"], end["best"][0] > 0)


def blocked(point: Tensor, direction: Tensor, bounds: tuple[Tensor, Tensor]) -> Tensor:
    """Which entries are at a bound that `direction` would cross."""
    return (point <= bounds[0]) & (direction < 0) | (point >= bounds[1]) & (direction > 0)


def _between(xp: ModuleType, best: Tensor, other: Tensor) -> Tensor:
    """The minimum of the cubic through both ends, kept away from each."""
    width, rise = other[0] - best[0], other[1] - best[1]
    near, far = best[2] * width, other[2] * width
    square, cube = 3 * rise - 2 * near - far, near + far - 2 * rise
    divisor = square + xp.sqrt(xp.maximum(square**2 - 3 * cube * near, 0))
    usable = (divisor < np.inf) & (divisor > 0)
    share = xp.where(usable, -near / xp.where(usable, divisor, 1), 0.2)
    return best[0] + xp.clip(share, 0.05, 0.9) * width
