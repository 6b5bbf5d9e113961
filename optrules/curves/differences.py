"""The slopes of a curve that cannot give its own."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_SHARES = (1e-15, *np.logspace(-13, -1, 13))  # Of a parameter, as moves that look for noise.
_UNEVEN = 1.382  # Equal moves are often rounded alike, which would hide the noise.
_CLEAR = 20  # A change of so many times its bend is more than noise.


class Noise(NamedTuple):
    """The `share` is of the curve's terms: itself, and each parameter times its slope."""

    share: float = 0.0
    norm: float = 0.0


class Differences:
    """Second-order differences within the bounds. Norms are those of the weighted curve.

    `noise` was measured where the curve's norm was `size`. In float32 it is far above float64's.
    """

    def __init__(
        self,
        curve: Callable[[np.ndarray], np.ndarray],
        bounds: tuple[np.ndarray, np.ndarray],
        weights: np.ndarray | float,
    ) -> None:
        self._curve, self._bounds, self._weights = curve, bounds, weights
        self.steps, self._are_kept = dict[int, float](), False
        self.noise, self.size = Noise(), 0.0
        self._measures, self._measured_at = list[Noise](), np.zeros(len(bounds[0]))

    def keep(self, steps: dict[int, float]) -> None:
        """Use steps that were found elsewhere, and measure no noise."""
        self.steps, self._are_kept = steps, bool(steps)

    def follow_noise(self, x: np.ndarray, curve: np.ndarray) -> None:
        """Measure it again if it may have changed, as after a poor start or one beside a 0/0."""
        size = self._norm(curve)
        if self._are_kept or not 0 < size < np.inf:
            return
        if not self.size / 4 < size < 4 * self.size:
            self.size, self._measures = size, []
        elif max(self._measures).share < 1e-6 or np.allclose(x, self._measured_at, 0.01, 0):
            return
        free = np.flatnonzero(np.less(*self._bounds)).tolist()
        found = [self._bend_and_term(x, curve, i) for i in free]
        terms = size + sum(term for _, term in found)
        each = [Noise(2 * bend / (terms if term else size), 2 * bend) for bend, term in found]
        self._measures.append(max(each, default=Noise()))
        # A rough curve has smooth spots, and a smooth one may have one rough spot.
        self.noise, self._measured_at = min(sorted(self._measures)[-2:]), x

    def rounding(self, curve: np.ndarray) -> float:
        """The norm of a change that is surely more than noise."""
        return max(8 * math.ulp(1) * self._norm(curve), 2 * self.noise.norm)

    def slope(self, x: np.ndarray, curve: np.ndarray, i: int) -> np.ndarray:
        """The step suits the curve, and not the parameter's size, which may be 0 or an offset."""
        if self._are_kept:
            return self._parabola(x, curve, i, self.steps[i])[0]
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
        """How far the parameter moves by a step within its bounds, and the curve there."""
        moved = np.clip(x + step * (np.arange(len(x)) == i), *self._bounds)
        return moved[i] - x[i], self._curve(moved)

    def _parabola(
        self, x: np.ndarray, curve: np.ndarray, i: int, step: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The slope and the curvature. Beside a bound, both new points are on one side."""
        low, high = (ends[i] for ends in self._bounds)
        shares = (1, 2) if x[i] - step < low else (-1, -2) if x[i] + step > high else (-1, 1)
        (near, first), (far, second) = (self.moved(x, i, k * step) for k in shares)
        chords = (first - curve) / near, (second - curve) / far
        half_curvature = (chords[1] - chords[0]) / (far - near)
        return chords[0] - half_curvature * near, 2 * half_curvature

    def _bend_and_term(self, x: np.ndarray, curve: np.ndarray, i: int) -> tuple[float, float]:
        """A move that is only just long enough to change the curve evenly bends by noise alone.

        With no such move, the term is 0.
        """
        bends = []
        for share in _SHARES:
            step = share * (abs(x[i]) or 1)
            step *= 1 if x[i] + 11 * step <= self._bounds[1][i] else -1
            end, last = self.moved(x, i, 2 * step)
            if np.array_equal(last, curve):
                bends.append(0.0)
                continue
            # It starts beside x, which may be on a jump.
            (start, first), (at, middle) = (self.moved(x, i, k * step) for k in (1, _UNEVEN))
            slope, change = (last - first) / (end - start), self._norm(last - first)
            bends.append(self._norm(middle - first - slope * (at - start)))
            if not _CLEAR * np.max(bends[-3:]) < change < np.inf:
                continue
            # A solver's error may look even by chance, but then it does not grow in proportion.
            at, far = self.moved(x, i, 11 * step)
            if share > 1e-3 or self._norm(far - first - slope * (at - start)) < 3 * change:
                return max(bends[-3:]), self._norm(slope) * abs(x[i] or 1)
        if not bends[1]:  # It has no effect, or only makes the curve jump.
            return 0.0, 0.0
        return float(np.median(np.nan_to_num(bends, posinf=0))), 0.0

    def _norm(self, change: np.ndarray) -> float:
        return float(np.linalg.norm(change * self._weights))
