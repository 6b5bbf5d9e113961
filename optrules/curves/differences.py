"""The slopes of a curve that cannot give its own."""

import math
from collections.abc import Callable
from statistics import median_low

import numpy as np

_UNEVEN = 0.382  # Equal moves are often rounded alike, which would hide the noise.


class Differences:
    """Second-order differences within the bounds. Norms are those of the weighted curve.

    `noise` is the curve's, as a share of its terms: itself, and each parameter times its slope. In
    float32 it is far above float64's. It was measured where the curve's norm was `size`.
    """

    def __init__(
        self,
        curve: Callable[[np.ndarray], np.ndarray],
        bounds: tuple[np.ndarray, np.ndarray],
        weights: np.ndarray | float,
    ) -> None:
        self._curve, self._bounds, self._weights = curve, bounds, weights
        self.steps, self.fixed_steps = dict[int, float](), dict[int, float]()
        self.noise = self.size = self._jitter = 0.0
        self._measures, self._measured_at = list[tuple[float, float]](), np.zeros(len(bounds[0]))

    def follow_noise(self, x: np.ndarray, curve: np.ndarray) -> None:
        """Measure it again if it may have changed, as after a poor start or one beside a 0/0."""
        size = self._norm(curve)
        if not 0 < size < np.inf:
            return
        if not self.size / 4 < size < 4 * self.size:
            self.size, self._measures = size, []
        elif max(self._measures)[0] < 1e-6 or np.allclose(x, self._measured_at, 0.01, 0):
            return
        found = [self._bend_and_term(x, i) for i in np.flatnonzero(np.less(*self._bounds)).tolist()]
        terms = size + sum(term for _, term in found)
        shares = [2 * bend / (terms if term else size) for bend, term in found]
        self._measures.append((max(shares, default=0), 2 * max(found, default=[0])[0]))
        self.noise, self._jitter = median_low(self._measures)  # A rough curve has smooth spots.
        self._measured_at = x

    def rounding(self, curve: np.ndarray) -> float:
        """The norm of a change that is surely more than noise."""
        return max(8 * math.ulp(1) * self._norm(curve), 2 * self._jitter)

    def slope(self, x: np.ndarray, curve: np.ndarray, i: int) -> np.ndarray:
        """The step suits the curve, and not the parameter's size, which may be 0 or an offset."""
        if i in self.fixed_steps:
            return self._parabola(x, curve, i, self.fixed_steps[i])[0]
        step, last = self.steps.get(i, 6e-6 * (abs(x[i]) or 1)), 1.0
        rounding, room = self.rounding(curve), (self._bounds[1][i] - self._bounds[0][i]) / 4
        for _ in range(8):
            self.steps[i] = step = min(step, room)
            slope, curvature = self._parabola(x, curve, i, step)
            change, bend = self._norm(slope) * 2 * step, self._norm(curvature) * step**2
            # The middle term lets the bend spoil the slope as much as the noise does.
            allowed = 1e-4 * change + (rounding * change) ** 0.5 + 10 * rounding
            is_long = not bend <= allowed and step > 1e-13 * abs(x[i])
            is_short = change < 1e8 * rounding and step < 1e-2 * max(abs(x[i]), 1)
            factor = 1 / 30 if is_long else 30 if is_short else 1
            if factor == 1 or (factor > 1 > last):
                break
            step, last = step * factor, factor
        return 0 * curve if change <= rounding else slope

    def moved(self, x: np.ndarray, i: int, step: float) -> tuple[float, np.ndarray]:
        """The parameter after a step within its bounds, and the curve there."""
        moved = np.clip(x + step * (np.arange(len(x)) == i), *self._bounds)
        return moved[i], self._curve(moved)

    def _parabola(
        self, x: np.ndarray, curve: np.ndarray, i: int, step: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The slope and the curvature. Beside a bound, both new points are on one side."""
        low, high = (ends[i] for ends in self._bounds)
        shares = (1, 2) if x[i] - step < low else (-1, -2) if x[i] + step > high else (-1, 1)
        (near, first), (far, second) = (self.moved(x, i, k * step) for k in shares)
        chords = (first - curve) / (near - x[i]), (second - curve) / (far - x[i])
        half_curvature = (chords[1] - chords[0]) / (far - near)
        return chords[0] - half_curvature * (near - x[i]), 2 * half_curvature

    def _bend_and_term(self, x: np.ndarray, i: int) -> tuple[float, float]:
        """A move that is only just long enough to change the curve evenly bends by noise alone.

        It starts beside x, which may be on a jump. With no such move, the term is 0.
        """
        bends = []
        for share in np.logspace(-13, -1, 13):
            step = share * (abs(x[i]) or 1)
            step *= 1 if x[i] + 11 * step <= self._bounds[1][i] else -1
            first, middle, last = (self.moved(x, i, k * step)[1] for k in (1, 1 + _UNEVEN, 2))
            bends.append(self._norm(middle - first - _UNEVEN * (last - first)))
            if not 20 * max(bends) < (change := self._norm(last - first)) < np.inf:
                continue
            # A solver's error may look even by chance, but then it does not grow in proportion.
            further = self._norm(self.moved(x, i, 11 * step)[1] - first - 10 * (last - first))
            if further < 3 * change or share > 1e-3:
                return max(bends), change / share
        # All is noise, or else the curve only jumps, which the least move does not reach.
        return float(np.median(np.nan_to_num(bends, posinf=0))) if bends[0] else 0.0, 0.0

    def _norm(self, change: np.ndarray) -> float:
        return float(np.linalg.norm(change * self._weights))
