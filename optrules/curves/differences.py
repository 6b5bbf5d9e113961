"""The slopes of a curve that cannot give its own."""

import math
from collections.abc import Callable

import numpy as np
from numpy.linalg import norm

_UNEVEN = 0.382  # Equal moves are often rounded alike, which would hide the noise.


class Differences:
    """Central differences within the bounds.

    `noise` is the curve's, as a share of its terms: itself, and each parameter times its slope. In
    float32 it is far above float64's. It was measured where the curve's norm was `size`.
    """

    def __init__(
        self, curve: Callable[[np.ndarray], np.ndarray], bounds: tuple[np.ndarray, np.ndarray]
    ) -> None:
        self._curve, self._bounds = curve, bounds
        self._steps, self._terms = dict[int, float](), np.zeros(len(bounds[0]))
        self.noise = self.size = 0.0

    def follow_noise(self, x: np.ndarray, curve: np.ndarray) -> None:
        """Measure it again once the curve's size has changed, as it does after a poor start."""
        size = float(norm(curve))
        if 0 < size < np.inf and not self.size / 4 < size < 4 * self.size:
            free = np.flatnonzero(np.less(*self._bounds)).tolist()
            bend = max((self._least_bend(x, curve, i) for i in free), default=0)
            self.noise, self.size = 2 * bend / (size + self._terms.sum()), size

    def slope(self, x: np.ndarray, curve: np.ndarray, i: int) -> np.ndarray:
        """The step suits the curve, and not the parameter's size, which may be 0 or an offset."""
        step, last, size = self._steps.get(i, 6e-6 * (abs(x[i]) or 1)), 1.0, norm(curve)
        rounding = max(8 * math.ulp(1) * size, 2 * self.noise * (size + self._terms.sum()))
        for _ in range(8):
            (left, before), (right, after) = (self.moved(x, i, h) for h in (-step, step))
            change, is_central = norm(after - before), left < x[i] < right
            bend = norm(after + before - 2 * curve) if is_central else 0
            # The middle term lets the bend spoil the slope as much as the noise does.
            allowed = 1e-4 * change + (rounding * change) ** 0.5 + 10 * rounding
            is_long = not bend <= allowed and step > 1e-13 * abs(x[i])
            is_short = change < 1e8 * rounding and step < 1e-2 * max(abs(x[i]), 1)
            factor = 1 / 30 if is_long else 30 if is_short else 1
            if factor == 1 or (factor > 1 > last):
                break
            step, last = step * factor, factor
        self._steps[i] = step
        if np.isfinite(change):
            self._terms[i] = change / (right - left) * abs(x[i])
        return 0 * curve if change <= rounding else (after - before) / (right - left)

    def moved(self, x: np.ndarray, i: int, step: float) -> tuple[float, np.ndarray]:
        """The parameter after a step within its bounds, and the curve there."""
        moved = np.clip(x + step * (np.arange(len(x)) == i), *self._bounds)
        return moved[i], self._curve(moved)

    def _least_bend(self, x: np.ndarray, curve: np.ndarray, i: int) -> float:
        """A move that is only just long enough to change the curve evenly bends by noise alone."""
        for step in np.logspace(-13, -2, 12) * (abs(x[i]) or 1):
            side = 1 if x[i] + step <= self._bounds[1][i] else -1
            near, far = (self.moved(x, i, side * h)[1] - curve for h in (_UNEVEN * step, step))
            if 200 * (bend := norm(near - _UNEVEN * far)) < norm(far) < np.inf:
                self._terms[i] = norm(far) / step * abs(x[i])
                return float(bend)
        return 0.0
