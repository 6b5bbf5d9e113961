"""Follows a run, keeps its best point, and decides when and why it ends."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from optrules.minimizing.distance import distance, free_entries
from optrules.minimizing.problem import Point, Problem

_POLISH = 0.01  # A search is cheap to go on with, so it aims this far inside the tolerance.
_SMALLEST_SIZE = 1e-3  # Of an entry's largest so far, for entries whose optimum is near zero.
_SETTLING = 50  # Steps.

_MESSAGES = {
    "converged": "It converged.",
    "max_steps": "It reached max_steps{far}. Raise that, or start nearer.",
    "stalled": "It can find no lower point{far}. The loss may have a kink or no minimum there, or "
    "rounding may hide its fall. Try another start, float64, or a looser tolerance.",
    "flat": "The loss is flat or curves down along {names}, so no minimum is settled there. "
    "Try another start.",
    "unbounded": "The loss falls without end, as {names} grows. Check its sign, or add bounds.",
    "nan": "The loss or its gradient is NaN or infinite{when}.",
    "callback": "The callback stopped it{far}.",
    "interrupted": "It was interrupted.",
}


@dataclass(frozen=True)
class Result:
    """How a run of `minimize` ended, or for a callback how it stands.

    Attributes:
        converged: Whether the parameters are within the tolerance of a local minimum.
        reason: "converged", "max_steps", "stalled", "flat", "unbounded", "nan", "callback" or
            "interrupted". A callback sees "running".
        loss: The loss at the parameters.
        gradient_norm: Its gradient's Euclidean norm, without the entries that press on a bound.
        steps: How many times the rule was called.
        evaluations: At how many points the loss was evaluated, with those that check the result.
        message: The reason as a sentence, with what to try.
    """

    converged: bool
    reason: str
    loss: float
    gradient_norm: float
    steps: int
    evaluations: int
    message: str


class Watch:
    """`searches` is for rules that never go uphill. Unless it `has_minimum`, as it has not under
    a penalty or a constraint that is no bound, the run has converged when it stops moving.
    """

    def __init__(
        self,
        problem: Problem,
        first: Point,
        bounds: Any,
        tolerance: float,
        searches: bool,
        has_minimum: bool,
    ) -> None:
        self._problem, self._bounds, self._tolerance = problem, bounds, tolerance
        self._searches, self._has_minimum = searches, has_minimum
        self._eps = float(np.finfo(problem.dtype).eps)
        self.best = self._last = self._first = self._landmark = first
        self._extents, self._slopes = abs(first.x), abs(first.gradient)
        self.steps = self._still = self._stale = self._next_check = 0
        self._errors, self._culprits = np.full(len(first.x), np.inf), np.zeros(len(first.x), bool)

    def see(self, point: Point) -> str | None:
        """Take in a step. Returns the reason to stop, if there is one."""
        self.steps += 1
        if not point.is_finite:
            self._culprits = abs(point.x) >= abs(point.x).max()
            return "unbounded" if point.loss == -np.inf or self._falls_forever() else "nan"
        self._extents = np.maximum(self._extents, abs(point.x))
        self._slopes = np.maximum(self._slopes, abs(point.gradient))
        move, self._last = (abs(point.x - self._last.x) / self._sizes(point)).max(), point
        self._still = 0 if move else self._still + 1
        self._stale = 0 if point.loss < self.best.loss else self._stale + 1
        if (
            point.loss <= self.best.loss + 256 * self._eps * abs(self.best.loss)
            or not self._has_minimum
        ):
            self.best = point
        if not self._has_minimum:
            return self._settled()
        if self._still >= (3 if self._searches else 2 * _SETTLING) or (
            self._searches and self._stale >= _SETTLING
        ):
            return "stalled"
        if self.steps >= 16 and not self.steps & (self.steps - 1):
            if self._falls_forever():
                return "unbounded"
            self._landmark = self.best
        aim = self._tolerance * (_POLISH if self._searches else 1)
        if move <= aim and self.steps >= self._next_check and point is self.best:
            before = self._problem.evaluations
            if self._is_within(aim):
                return "converged"
            # So that checks take a small share of the run.
            self._next_check = self.steps + self._problem.evaluations - before
        return None

    def verdict(self, reason: str) -> Result:
        """Whatever ended the run, the best point may be a minimum, or show a better reason."""
        if reason in ("stalled", "max_steps", "callback") and self._has_minimum:
            if self._is_within(self._tolerance):
                reason = "converged"
            elif reason != "callback" and self._falls_forever():
                reason = "unbounded"
            elif reason == "stalled" and self._is_flat():
                reason = "flat"
        labels, worst = np.array(self._problem.labels), self._errors.max()
        far = f", and {labels[self._errors.argmax()]} may still be off by {worst:.1g} of its size"
        message = _MESSAGES[reason].format(
            names=", ".join(list(dict.fromkeys(labels[self._culprits].tolist()))[:5]),
            far=far if worst < 1e300 else "",
            when=" after a step. Lower the rate" if self.steps else " at the start. Check the data",
        )
        return self.result(self.best, reason, message)

    def result(self, point: Point, reason: str = "running", message: str = "") -> Result:
        size = float(np.linalg.norm(point.gradient[free_entries(point, self._bounds)]))
        counts = self.steps, self._problem.evaluations
        return Result(reason == "converged", reason, point.loss, size, *counts, message)

    def _sizes(self, point: Point) -> np.ndarray:
        """What each entry's error is measured against."""
        work = self._extents * self._slopes
        # One that starts at zero and is moved only by rounding has no size of its own.
        idle = (self._first.x == 0) & (work <= self._eps**1.5 * max(abs(point.loss), work.max()))
        return np.where(idle, 1, np.maximum(abs(point.x), _SMALLEST_SIZE * self._extents))

    def _is_within(self, tolerance: float) -> bool:
        found = distance(self._problem, self.best, self._sizes(self.best), self._bounds)
        self._errors, self._culprits = found
        return bool(found.steps.max() <= tolerance and not found.flat.any())

    def _is_flat(self) -> bool:
        """Whether no entry, or else some entry that is not yet settled, changes the loss."""
        effects = abs(self.best.gradient) * self._sizes(self.best)
        level = effects <= self._eps * abs(self.best.loss)
        is_stationary = self._errors.max() <= self._tolerance
        self._culprits = self._culprits & (level | is_stationary) | level & (self._errors > 1e-3)
        return bool(self._culprits.any())

    def _falls_forever(self) -> bool:
        """Whether each tenfold distance along the run's course takes as much off the loss."""
        course = self.best.x - (self._first if self._landmark is self.best else self._landmark).x
        low, high = self._bounds or (-np.inf, np.inf)
        loss, fall = self.best.loss, 0.0
        for power in range(100):
            there = self._problem(np.clip(self.best.x + 10.0**power * course, low, high)).loss
            if there == -np.inf or (not np.isfinite(there) and power > 12):
                break
            if not loss - there > fall / 2:
                return False
            loss, fall = there, loss - there
        self._culprits = abs(course) >= abs(course).max()
        return True

    def _settled(self) -> str | None:
        if self.steps % _SETTLING:
            return None
        lately, in_all = (
            abs(self.best.x - x.x) / self._sizes(self.best) for x in (self._landmark, self._first)
        )
        self._landmark, self._errors = self.best, lately
        if lately.max() <= self._tolerance * min(1, in_all.max()):
            return "converged" if in_all.any() or not self.best.gradient.any() else "stalled"
        return None
