"""Schedules: callables of k, the number of steps taken so far, for any numeric option.

One that has an end holds its last value after it.
"""

from types import ModuleType

import numpy as np

from optrules.toolkit import (
    AtLeastOne,
    Boundaries,
    Count,
    NonNegative,
    Number,
    Part,
    Parts,
    Positive,
    PositiveCount,
    Share,
    Tensor,
    schedule,
)

__all__ = [
    "constant",
    "cosine",
    "episodic",
    "exponential",
    "inverse",
    "join",
    "linear",
    "one_cycle",
    "piecewise",
    "polynomial",
    "restarts",
    "step",
    "warmup",
]

Scalar = Tensor | float


@schedule
def constant(k: Scalar, xp: ModuleType, value: Number) -> Scalar:
    """Always `value`."""
    return value


@schedule
def linear(k: Scalar, xp: ModuleType, start: Number, end: Number, steps: PositiveCount) -> Scalar:
    """A straight line from `start` at k = 0 to `end` at k = `steps`."""
    return _blend(start, end, 1 - _progress(k, xp, steps))


@schedule
def polynomial(
    k: Scalar, xp: ModuleType, start: Number, end: Number, steps: PositiveCount, power: Positive = 2
) -> Scalar:
    """end + (start - end)·(1 - k/steps)^power."""
    return _blend(start, end, (1 - _progress(k, xp, steps)) ** power)


@schedule
def cosine(
    k: Scalar, xp: ModuleType, peak: Number, steps: PositiveCount, end: Number = 0
) -> Scalar:
    """Half a cosine wave from `peak` at k = 0 to `end` at k = `steps`, and `end` after that."""
    return _blend(peak, end, _wave(k, xp, steps))


@schedule
def exponential(
    k: Scalar, xp: ModuleType, start: Number, rate: Positive, steps: PositiveCount
) -> Scalar:
    """start·rate^(k/steps)."""
    return start * rate ** (k / steps)


@schedule
def step(
    k: Scalar, xp: ModuleType, start: Number, factor: NonNegative, every: PositiveCount
) -> Scalar:
    """start·factor^⌊k/every⌋."""
    return start * factor ** (k // every)


@schedule
def inverse(
    k: Scalar, xp: ModuleType, start: Number, gamma: NonNegative, power: NonNegative
) -> Scalar:
    """start·(1 + gamma·k)^-power."""
    return start * (1 + gamma * k) ** -power


@schedule
def episodic(k: Scalar, xp: ModuleType, start: Number, every: PositiveCount) -> Scalar:
    """start / (⌊k/every⌋ + 1)."""
    return start / (k // every + 1)


@schedule
def one_cycle(
    k: Scalar,
    xp: ModuleType,
    peak: Number,
    steps: PositiveCount,
    pct_start: Share = 0.3,
    div_factor: Positive = 25,
    final_div_factor: Positive = 1e4,
) -> Scalar:
    """Up to `peak` over the first `pct_start` of `steps`, and then down (Smith and Topin, 2019).

    Both are half cosine waves. It starts at peak / div_factor, and ends `final_div_factor` times
    lower than that.
    """
    rise, start = xp.floor(pct_start * steps), peak / div_factor
    up = _blend(start, peak, _wave(k, xp, xp.maximum(rise, 1)))
    down = _blend(peak, start / final_div_factor, _wave(k - rise, xp, xp.maximum(steps - rise, 1)))
    return xp.where(k < rise, up, down)


@schedule
def piecewise(k: Scalar, xp: ModuleType, boundaries: Boundaries, values: Parts) -> Scalar:
    """`values[0]` at first, and `values[i + 1]` from k = `boundaries[i]`."""
    result = values[0](k)
    for boundary, value in zip(boundaries, values[1:], strict=True):
        result = xp.where(k < boundary, result, value(k))
    return result


@schedule
def join(k: Scalar, xp: ModuleType, schedules: Parts, boundaries: Boundaries) -> Scalar:
    """`schedules[0]` at first, and from k = `boundaries[i]` the next, counting from 0 again."""
    result = schedules[0](k)
    for boundary, later in zip(boundaries, schedules[1:], strict=True):
        result = xp.where(k < boundary, result, later(xp.maximum(k - boundary, 0)))
    return result


@schedule
def warmup(k: Scalar, xp: ModuleType, schedule: Part, steps: Count) -> Scalar:
    """A straight line from 0 to the schedule's first value at k = `steps`, where it then starts."""
    return xp.where(k < steps, k / xp.maximum(steps, 1), 1) * schedule(xp.maximum(k - steps, 0))


@schedule
def restarts(
    k: Scalar,
    xp: ModuleType,
    schedule: Part,
    every: PositiveCount,
    growth: AtLeastOne = 1,
    factor: NonNegative = 1,
) -> Scalar:
    """Starts the schedule again after `every` steps (Loshchilov and Hutter, 2017).

    Each cycle is the last one stretched `growth` times, and multiplied by `factor`.
    """
    grows = xp.greater(growth, 1)
    ratio = xp.where(grows, growth, 2)

    def start_of(cycle: Scalar) -> Scalar:
        return every * xp.where(
            grows, (ratio ** xp.where(grows, cycle, 0) - 1) / (ratio - 1), cycle
        )

    estimate = xp.where(grows, xp.log1p(k / every * (ratio - 1)) / xp.log(ratio), k / every)
    nearest = xp.floor(estimate + 0.5)  # Rounding could put a cycle's first step on either side.
    cycle = xp.where(k < start_of(nearest), nearest - 1, nearest)
    return factor**cycle * schedule((k - start_of(cycle)) / growth**cycle)


def _progress(k: Scalar, xp: ModuleType, steps: Scalar) -> Scalar:
    return xp.minimum(k / steps, 1)


def _wave(k: Scalar, xp: ModuleType, steps: Scalar) -> Scalar:
    return (1 + xp.cos(np.pi * _progress(k, xp, steps))) / 2


def _blend(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    """Exactly `start` at weight 1, and exactly `end` at 0."""
    return weight * start + (1 - weight) * end
