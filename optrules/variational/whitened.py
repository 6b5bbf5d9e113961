"""The posterior in the coordinates z in which its Gaussian fits are standard normal."""

from collections.abc import Sequence

import numpy as np

from optrules.variational.density import Density
from optrules.variational.funnels import Funnel
from optrules.variational.gaussian import Gaussian


class Whitened:
    """With a fit for each of several modes, it lays them on top of one another.

    Each z stands for one point in each fit, and has the sum of their densities. Where fits overlap,
    they share the density by their own. So a chain has only one mode to explore, and picking among
    the points by density gives each mode its true weight (Wang, Jones and Meng, 2022).
    """

    def __init__(
        self,
        density: Density,
        fits: Sequence[Gaussian],
        elbos: Sequence[float],
        funnel: Funnel | None = None,
    ) -> None:
        """A `funnel` is for a single fit."""
        self.density, self.fits, self.funnel = density, fits, funnel
        # As one matrix, L takes the fewest calls of NumPy, which cost more than a small model.
        q = fits[0]
        self._factor = None if q.rest.size else q.columns[:, np.argsort(q.dense)]
        self._log_sizes = np.array([q.log_determinant for q in fits])
        self._log_heights = np.array(elbos) - self._log_sizes

    def __call__(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient."""
        if self.funnel:
            z, backward = self.funnel.forward(z)
            value, slope = self._of_first(z)
            growth, slope = backward(slope)
            return value + growth, slope
        if len(self.fits) == 1:
            return self._of_first(z)
        terms, grads = self._terms(z)
        total = np.logaddexp.reduce(terms)
        slopes = [q.whitened(g) for q, g in zip(self.fits, grads, strict=True)]
        return float(total), np.exp(terms - total) @ slopes

    def points(self, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The draws of the posterior that these stand for."""
        rows, count = z.reshape(-1, z.shape[-1]), len(self.fits)
        if count == 1:
            points = np.empty(rows.shape)
            for i, u in enumerate(rows):
                points[i] = self.fits[0].points(self.funnel.forward(u)[0] if self.funnel else u)
            return points.reshape(z.shape)
        picked = [int(np.argmax(self._terms(x)[0] + rng.gumbel(size=count))) for x in rows]
        return np.reshape(
            [self.fits[k].points(x) for k, x in zip(picked, rows, strict=True)], z.shape
        )

    def _of_first(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        q = self.fits[0]
        if self._factor is None:
            value, grad = self.density.at(q.points(z))
            return value, q.whitened(grad)
        value, grad = self.density.at(q.mean + self._factor.dot(z))
        return value, grad.dot(self._factor)

    def _terms(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log of each fit's share, and its gradient at that fit's point."""
        points = np.array([q.points(z) for q in self.fits])
        values, grads = self.density(points)
        # By fit, and then by point.
        standard = np.array([q.standardized(points) for q in self.fits])
        scores = np.array([q.score(x) for q, x in zip(self.fits, standard, strict=True)])
        shares = self._log_heights[:, None] - (standard**2).sum(axis=2) / 2
        shares -= np.logaddexp.reduce(shares, axis=0)
        grads += scores.diagonal().T - np.einsum("fp,fpd->pd", np.exp(shares), scores)
        terms = values + self._log_sizes + shares.diagonal()
        usable = np.isfinite(terms) & np.isfinite(grads).all(axis=1)
        return np.where(usable, terms, -np.inf), np.where(usable[:, None], grads, 0)
