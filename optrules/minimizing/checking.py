"""Decides whether a point is a local minimum, and looks for a lower one if it is not."""

from typing import NamedTuple

import numpy as np

from optrules.minimizing.gauss_newton import GaussNewton
from optrules.minimizing.kinks import kinks
from optrules.minimizing.problem import Point, Problem
from optrules.minimizing.quadratic import Quadratic

_GROWTH = 4


class Finding(NamedTuple):
    """`errors` are shares of the sizes. `held` marks the entries whose minimum is a kink.

    A kink that is no entry's own minimum `is_kinked`, and has infinite errors. `better` is a point
    to go on from. `for_errors` is the same point, with chords in place of slopes at any cusps.
    """

    is_minimum: bool
    errors: np.ndarray
    flat: np.ndarray
    held: np.ndarray
    better: Point | None = None
    is_saddle: bool = False
    is_kinked: bool = False
    for_errors: Point | None = None


class MinimumCheck:
    """`fall` is how much the run has lowered the loss, in `steps`."""

    def __init__(
        self, problem: Problem, point: Point, sizes: np.ndarray, fall: float, steps: int
    ) -> None:
        self._problem, self._point, self._sizes, self._steps = problem, point, sizes, steps
        self._loss_size, self._noise = abs(point.loss) + fall, problem.noise(point)
        self._fall = fall

    def finding(self, tolerance: float, held: np.ndarray, is_last: bool) -> Finding:
        """`held` is from the check before. Unless it `is_last`, it stops at the first doubt."""
        found = self._nearby(tolerance, held, is_last)
        may_end = found.is_minimum or (is_last and not found.better)
        if not may_end or not (lasting := self._problem.with_lasting_slopes(self._point)):
            return found
        # One residual's cusp makes a narrow dip, which may be on the side of a slope.
        free = np.flatnonzero(self._problem.free_entries(lasting) & ~found.held)
        step = np.zeros_like(self._sizes)
        step[free] = GaussNewton(self._problem, lasting, free, self._noise).step if len(free) else 0
        lower = self._grown(step, self._noise, 0) or self._grown(step / _GROWTH, self._noise, 0)
        if lower:
            return found._replace(is_minimum=False, better=lower, is_saddle=True)
        return found._replace(for_errors=lasting)

    def _nearby(self, tolerance: float, held: np.ndarray, is_last: bool) -> Finding:
        point, sizes, (low, high) = self._point, self._sizes, self._problem.bounds
        errors, flat = np.zeros_like(sizes), np.zeros(len(sizes), bool)
        # The Jacobian's own step, unlike a difference of gradients, is not misled by a kink.
        if is_last or point.jacobian is None:
            kinked, held = self._kinks(tolerance)
            if (unsettled := kinked & ~held).any():
                return Finding(False, np.where(unsettled, np.inf, 0), flat, held, is_kinked=True)
        free = np.flatnonzero(self._problem.free_entries(point) & ~held)
        if not len(free):
            return Finding(True, errors, flat, held)
        model = Quadratic(self._problem, point, free, sizes, self._noise, self._fall, self._steps)

        def spread(vector: np.ndarray) -> np.ndarray:
            whole = np.zeros_like(sizes)
            whole[free] = np.where(np.isnan(vector), np.inf, vector) * model.sizes[free]
            return whole

        vector, flat[free] = model.newton(is_last)
        # An entry that is about to meet its bound has only that far to go.
        step = np.clip(spread(vector), low - point.x, high - point.x)
        step[model.is_lost] = 0
        errors = abs(step) / sizes
        is_near = errors.max() <= tolerance
        if not (is_near or is_last or flat.any()):
            return Finding(False, errors, flat, held)

        # Rounding in the loss can hide the gain of a last short step from the solver.
        is_short = is_last and tolerance < errors.max() <= tolerance**0.5 and not flat.any()
        if is_short and point.jacobian is not None:
            # With large residuals, the Jacobian's step overshoots.
            last = step if model.is_like_gauss_newton() else spread(model.by_hessian().vector)
            if np.isfinite(last).all() and (nearer := self._level_after(last)):
                return Finding(False, errors, flat, held, nearer)

        # A size may be a mere offset, so the loss that is left to gain must be small too.
        gain = abs(point.gradient @ step) / 2 if is_near else np.inf
        slack = self._noise + tolerance**2 * self._loss_size
        if gain > slack and not flat.any() and (lower := self._lower_along(step, self._noise)):
            return Finding(False, errors, flat, held, lower)

        if is_near and not flat.any() and model.is_like_gauss_newton():
            return Finding(True, errors, flat, held)
        vector, downward = model.softest()
        flat[free] |= downward
        lower = None
        if flat.any() or is_near:
            lower = self._way_out(spread(vector), bool(flat.any()), tolerance, slack + 4 * gain)
        if is_near and not flat.any() and not lower:
            lower = self._way_out(spread(model.weakest()), False, tolerance, slack + 4 * gain)
        is_minimum = bool(is_near and not flat.any() and not lower)
        return Finding(is_minimum, errors, flat, held, lower, is_saddle=lower is not None)

    def _kinks(self, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        point = self._point
        radii = tolerance * np.fmin(self._sizes, self._loss_size / abs(point.gradient))
        return kinks(self._problem, point, np.maximum(radii, 64 * self._problem.eps * abs(point.x)))

    def _way_out(
        self, direction: np.ndarray, is_flat: bool, tolerance: float, slack: float
    ) -> Point | None:
        """A lower point to either side. That also shows a saddle that has no curvature."""
        length = min(max(1e-3, 10 * tolerance), 0.1)
        shift = direction * length / abs(direction / self._sizes).max()
        for side in (shift, -shift):
            if is_flat:
                lower = self._lower_along(side, self._noise, tries=30)
            else:  # Far along a valley of equal minima, rounding alone would give a lower loss.
                lower = self._grown(side, slack, level_tries=4)
            if lower:
                return lower
        return None

    def _lower_along(self, shift: np.ndarray, slack: float, tries: int = 0) -> Point | None:
        """Shorten the shift while the loss rises, and then lengthen it."""
        if not np.isfinite(shift).all():
            return None
        for _ in range(20):
            if self._loss_after(shift) <= self._point.loss + slack:
                return self._grown(shift, slack, tries)
            shift = shift / _GROWTH**2
        return None

    def _grown(self, shift: np.ndarray, slack: float, level_tries: int) -> Point | None:
        """Lengthen the shift while the loss falls, or for a few tries while it stays level."""
        best, lowest = None, self._point.loss - slack
        for tried in range(40):
            if (loss := self._loss_after(shift)) < lowest:
                best, lowest = shift, loss
            elif best is not None or tried >= level_tries or not loss <= self._point.loss + slack:
                break
            shift = shift * _GROWTH
        if best is None:
            return None
        lower = self._problem(np.clip(self._point.x + best, *self._problem.bounds))
        return lower if lower.is_finite else None

    def _level_after(self, shift: np.ndarray) -> Point | None:
        there = self._problem(np.clip(self._point.x + shift, *self._problem.bounds))
        is_level = abs(there.loss - self._point.loss) <= self._noise
        is_flatter = abs(there.gradient @ shift) < abs(self._point.gradient @ shift) / 2
        return there if is_level and is_flatter else None

    def _loss_after(self, shift: np.ndarray) -> float:
        return self._problem.loss_at(np.clip(self._point.x + shift, *self._problem.bounds))
