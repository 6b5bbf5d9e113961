"""Follows a run, keeps its best point, and decides when and why it ends."""

import numpy as np

from optrules.minimizing.checking import Finding, MinimumCheck
from optrules.minimizing.problem import Point, Problem
from optrules.minimizing.result import Result

_POLISH = 0.01  # A search is cheap to go on with, so it aims this far inside the tolerance.
_SMALLEST_SIZE = 1e-3  # Of an entry's largest so far, for entries whose optimum is near zero.
_SETTLING = 50  # Steps.
_MOST_FOR_REMEDIES = 10_000  # Evaluations.

_MESSAGES = {
    "converged": "It converged.",
    "max_steps": "It reached max_steps{far}. Raise that, or start nearer.",
    "stalled": "It can find no lower point{far}. The loss may have a jump or no minimum there, or "
    "rounding may hide its fall. Try another start, float64, or a looser tolerance.",
    "stopped": "The rule has stopped moving{far}. Its rate may have died away, or weight decay may "
    "hold it back. Try lbfgs.",
    "kink": "It stopped on a kink in {names}, which may or may not be the minimum. Smooth the "
    "kink, or give it a parameter of its own, as in abs(w).",
    "flat": "The loss is flat or curves down along {names}, so no minimum is settled there. "
    "Try another start.",
    "unbounded": "The loss falls without end, as {names} grows. Check its sign, or add bounds.",
    "nan": "The loss is NaN or infinite{when}.",
    "nan_gradient": "The loss is finite, but its gradient for {names} is not. Look for 0·∞ or an "
    "infinite slope, as from a power, a root or a logarithm of 0.",
    "rested": "It came to rest, but a wrapper changes the loss in a way that cannot be checked. "
    "Put that change in the loss.",
    "callback": "The callback stopped it{far}.",
    "interrupted": "It was interrupted.",
}
_PUBLIC_REASONS = {
    "nan_gradient": "nan",
    "kink": "stalled",
    "stopped": "stalled",
    "rested": "stalled",
}


class Watch:
    """`searches` is for rules that never go uphill. Unless the problem `has_minimum`, as it has
    not under a penalty or a constraint that is no bound, it only waits for the rule to rest.
    """

    def __init__(
        self, problem: Problem, first: Point, tolerance: float, searches: bool, has_minimum: bool
    ) -> None:
        self._problem, self._tolerance = problem, tolerance
        self._searches, self._has_minimum = searches, has_minimum
        self.best = self._last = self._first = self._landmark = first
        self._extents, self._slopes, self._lowest = abs(first.x), abs(first.gradient), first.loss
        self.steps = self._still = self._stale = self._next_check = self._spent_on_checks = 0
        self._errors, self._move = np.full(len(first.x), np.inf), 0.0
        self.held = self._culprits = np.zeros(len(first.x), bool)
        self._for_errors: Point | None = None

    @property
    def end(self) -> Point:
        if self._for_errors and np.array_equal(self._for_errors.x, self.best.x):
            return self._for_errors
        return self.best.for_user or self.best

    def fault(self, point: Point) -> str | None:
        """Why the run cannot go on from this point, if it cannot."""
        if point.is_finite:
            return None
        if self.steps and (point.loss == -np.inf or self._falls_forever()):
            self._culprits = abs(point.x) >= abs(point.x).max()
            return "unbounded"
        self._culprits = ~np.isfinite(point.gradient)
        return "nan_gradient" if np.isfinite(point.loss) else "nan"

    def see(self, point: Point) -> str | None:
        """Take in a step. Returns the reason to stop, or "restart" to go on from `best`."""
        self.steps += 1
        if reason := self.fault(point):
            return reason
        self._extents = np.maximum(self._extents, abs(point.x))
        self._slopes = np.maximum(self._slopes, abs(point.gradient))
        # After a very distant start, a small optimum must not pass for zero.
        sizes = np.minimum(self._sizes(point), np.maximum(abs(point.x), 1))
        move = (abs(point.x - self._last.x) / sizes).max()
        next_move = self._next_move(point, move)
        self._last, self._move = point, move
        if not self._has_minimum:
            self.best = point
            return "rested" if self._is_at_rest() else None
        self._still = 0 if move else self._still + 1
        # A search can creep along a kink or a funnel for ever.
        least_fall = self._problem.eps**0.5 * abs(self.best.loss) if move <= self._tolerance else 0
        self._stale = 0 if point.loss < self._lowest - least_fall else self._stale + 1
        self._lowest = min(self._lowest, point.loss)
        rise = point.loss - self.best.loss
        if rise <= 0 or rise <= self._problem.noise(self.best):
            self.best = point
        if self._still >= (3 if self._searches else 2 * _SETTLING) or (
            self._searches and self._stale >= _SETTLING
        ):
            return self._check(self._tolerance, is_stuck=True)
        if is_landmark := self.steps >= 16 and not self.steps & (self.steps - 1):
            if self._falls_forever():
                return "unbounded"
            self._landmark = self.best
        aim = self._tolerance * (_POLISH if self._searches else 1)
        if self.steps < self._next_check:
            return None
        if next_move <= aim and point is self.best:
            return self._check(aim, is_stuck=False)
        # Rounding in the residuals may keep the point moving, which only a check can tell.
        is_jittering = self._stale > 0 and next_move >= move
        if point.jacobian is not None and (is_jittering or is_landmark):
            return self._check(aim if self._stale else 0, is_stuck=False)
        return None

    def take_up(self, problem: Problem) -> str:
        """Follow a search on a restated problem, from where the rule came to rest."""
        self._problem, self._searches, self._has_minimum = problem, True, True
        self._landmark = self.best = problem(self.best.x)
        self._lowest = self.best.loss
        return self.fault(self.best) or "restart"

    def verdict(self, reason: str) -> Result:
        """A run that was cut short may be at a minimum all the same, or show a better reason."""
        if reason in ("max_steps", "callback") and self._has_minimum:
            if self._finding(self._tolerance, is_last=False).is_minimum:
                reason = "converged"
            elif reason == "max_steps" and self._falls_forever():
                reason = "unbounded"
        labels, worst = np.array(self._problem.labels), self._errors.max()
        far = f", and {labels[self._errors.argmax()]} may still be off by {worst:.1g} of its size"
        message = _MESSAGES[reason].format(
            names=", ".join(list(dict.fromkeys(labels[self._culprits].tolist()))[:5]),
            far=far if self._tolerance < worst < 1e300 else "",
            when=" after a step. Lower the rate" if self.steps else " at the start. Check the data",
        )
        return self.result(self.best, _PUBLIC_REASONS.get(reason, reason), message)

    def result(self, point: Point, reason: str = "running", message: str = "") -> Result:
        free = self._problem.free_entries(point) & ~self.held
        figures = (point.for_user or point).loss, float(np.linalg.norm(point.gradient[free]))
        counts = self.steps, self._problem.evaluations
        return Result(reason == "converged", reason, *figures, *counts, message)

    def _next_move(self, point: Point, move: float) -> float:
        """A guess. A check with a Jacobian is cheap, so it need not wait for one more step."""
        has_levelled = point.loss > (1 - self._tolerance) * self._last.loss
        is_closing_in = point.jacobian is not None and has_levelled and move < self._move
        return move * move / self._move if is_closing_in else move

    def _check(self, tolerance: float, is_stuck: bool) -> str | None:
        found = self._finding(tolerance, is_stuck)
        if found.is_minimum:
            self.held = found.held
            return "converged"
        if is_stuck and self._falls_forever():
            return "unbounded"
        # A rule with no search is helped off a saddle, but must get down a slope by itself.
        better = found.better if found.is_saddle or (is_stuck and self._searches) else None
        has_remedy = better or (found.held != self.held).any()
        if has_remedy and self._spent_on_checks < _MOST_FOR_REMEDIES:
            self.best, self.held = better or self.best, found.held
            self._still = self._stale = self._next_check = 0
            return "restart"
        if not is_stuck:
            return None
        if found.is_kinked:
            self._culprits = found.errors > 0
            return "kink"
        if self._is_flat():
            return "flat"
        return "stalled" if self._searches else "stopped"

    def _finding(self, tolerance: float, is_last: bool) -> Finding:
        before, fall = self._problem.evaluations, abs(self._first.loss - self.best.loss)
        check = MinimumCheck(self._problem, self.best, self._sizes(self.best), fall, self.steps)
        found = check.finding(tolerance, self.held, is_last)
        self._errors, self._culprits = found.errors, found.flat
        self._for_errors = found.for_errors
        # So that checks take a small share of the run.
        self._next_check = self.steps + (spent := self._problem.evaluations - before)
        self._spent_on_checks += spent
        return found

    def _sizes(self, point: Point) -> np.ndarray:
        """What each entry's error is measured against."""
        work = self._extents * self._slopes
        # One that starts at zero and is moved only by rounding has no size of its own.
        least = self._problem.eps**1.5 * max(abs(point.loss), work.max())
        idle = (self._first.x == 0) & (work <= least)
        return np.where(idle, 1, np.maximum(abs(point.x), _SMALLEST_SIZE * self._extents))

    def _is_flat(self) -> bool:
        """Whether no entry, or else some entry that is not yet settled, changes the loss."""
        effects = abs(self.best.gradient) * self._sizes(self.best)
        level = effects <= self._problem.eps * abs(self.best.loss)
        is_stationary = self._errors.max() <= self._tolerance
        self._culprits = self._culprits & (level | is_stationary) | level & (self._errors > 1e-3)
        return bool(self._culprits.any())

    def _falls_forever(self) -> bool:
        """Whether each tenfold distance along the run's course takes as much off the loss."""
        course = self.best.x - (self._first if self._landmark is self.best else self._landmark).x
        loss, fall = self.best.loss, 0.0
        for power in range(100):
            there = self._problem.loss_at(
                np.clip(self.best.x + 10.0**power * course, *self._problem.bounds)
            )
            if there == -np.inf or (not np.isfinite(there) and power > 12):
                break
            if not loss - there > fall / 2:
                return False
            loss, fall = there, loss - there
        self._culprits = abs(course) >= abs(course).max()
        return True

    def _is_at_rest(self) -> bool:
        if self.steps % _SETTLING:
            return False
        lately, in_all = (
            abs(self.best.x - x.x) / self._sizes(self.best) for x in (self._landmark, self._first)
        )
        self._landmark, self._errors = self.best, lately
        return bool(lately.max() <= self._tolerance * min(1, in_all.max()))
