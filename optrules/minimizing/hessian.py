"""The Hessian at a point, from differences of gradients that stay within the bounds."""

import numpy as np

from optrules.minimizing.problem import Point, Problem

_OUTLYING = 30  # A curvature that is this many times off the median gets a scale of its own.


class Hessian:
    """It covers the entries `free`. `sizes` are their units, and `noise` the loss's rounding."""

    def __init__(
        self, problem: Problem, point: Point, free: np.ndarray, sizes: np.ndarray, noise: float
    ) -> None:
        self._problem, self._point, self._free = problem, point, free
        self._sizes, self._eps = sizes[free], problem.eps
        self._noise = noise
        self._x, self._low, self._high = (x[free] for x in (point.x, *problem.bounds))

    def matrix(self, central: bool) -> np.ndarray:
        """In units of the sizes. Central differences cost twice as much, and are more exact."""
        length, signs = self._eps ** (1 / 3), (1, -1) if central else (1,)
        columns = [
            np.mean([self._times(shift, sign * length) for sign in signs], axis=0)
            for shift in np.diag(self._sizes)
        ]
        scaled = np.array(columns) * self._sizes
        return (scaled + scaled.T) / 2

    def along(self, v: np.ndarray) -> np.ndarray:
        """The product with a vector, in units of the sizes."""
        return self._sizes * self._times(v * self._sizes, self._eps**0.4 / abs(v).max())

    def times(self, v: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """The product with a vector, in units of `scales`."""
        # Rounding would swallow the move of an entry that is small only by chance.
        reach = np.maximum(self._sizes, np.quantile(self._sizes, 0.9) * np.minimum(scales, 1))
        # No one length suits entries whose scales are very unlike their sizes.
        ratios = np.log(scales / reach)
        bands = np.round((ratios - np.median(ratios)) / np.log(self._eps) * 4)
        shifts = [np.where(bands == band, v * scales, 0) for band in np.unique(bands)]
        products = (self._times(x, self._eps**0.4 / abs(x / reach).max()) for x in shifts)
        return scales * sum(products)

    def balanced(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Scales that give the rows like norms (Ruiz, 2001), and estimates of those norms."""
        scales = np.ones(len(self._free))
        for _ in range(8):
            probes = rng.choice([-1, 1], (3, len(scales))) * rng.uniform(0.5, 1.5, (3, len(scales)))
            norms = np.mean([abs(self.times(v, scales)) for v in probes], axis=0)
            if not (np.isfinite(norms).all() and norms.any()):
                break
            ratios = norms / np.median(norms[norms > 0])
            outlying = (ratios > _OUTLYING) | (ratios > 0) & (ratios < 1 / _OUTLYING)
            if not outlying.any():
                break
            scales /= np.sqrt(np.where(ratios > 0, ratios, 1))
        return scales, norms

    def _times(self, shift: np.ndarray, length: float) -> np.ndarray:
        """The product with `shift`. Entries that have no room ahead move back instead."""
        ahead = self._x + length * shift
        room = (self._high - self._x) - (self._x - self._low)
        back = (ahead > self._high) & (room < 0) | (ahead < self._low) & (room > 0)
        forward, backward = np.where(back, 0, shift), np.where(back, shift, 0)
        return self._difference(forward, length) + self._difference(backward, -length)

    def _difference(self, shift: np.ndarray, length: float) -> np.ndarray:
        """The length shrinks until the loss is quadratic over it, as a size may be an offset."""
        if not shift.any():
            return shift
        here, x = self._point, self._point.x.copy()
        least = (
            1024 * self._eps / (abs(shift) / np.maximum(abs(self._x), 1e-20 * self._sizes)).max()
        )
        while True:
            x[self._free] = np.clip(self._x + length * shift, self._low, self._high)
            there = self._problem.gradient_at(x.copy())
            move, change = there.x - here.x, there.gradient - here.gradient
            error = there.loss - here.loss - move @ (here.gradient + change / 2)
            if abs(error) <= 0.01 * abs(move @ change) + self._noise or abs(length) < 10 * least:
                taken = move[self._free] @ shift / (shift @ shift)
                return change[self._free] / taken
            length = np.sign(length) * max(abs(length) / 100, least)
