"""A Gaussian whose covariance is a diagonal plus low rank, and its natural-gradient step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

_LEAST_CURVATURE = 0.01  # So that no step makes the fit more than ten times as wide.


class Mixing(NamedTuple):
    """A sparse matrix that correlates each group's effects, and its inverse."""

    forward: sparse.csr_array
    backward: sparse.csr_array


@dataclass(frozen=True)
class Gaussian:
    """x = mean + L·z, for standard normal z.

    The `dense` entries can have any correlations, with one another and with the rest. Given them,
    the rest are independent, but for any `mixing`. So L is its `columns` for those entries, and
    elsewhere the mixing times a `diagonal`.
    """

    mean: np.ndarray
    dense: np.ndarray
    columns: np.ndarray
    diagonal: np.ndarray  # It is 0 at the dense entries.
    log_determinant: float
    mixing: Mixing | None = None

    @classmethod
    def around(cls, mean: np.ndarray, dense: np.ndarray, scale: float) -> "Gaussian":
        columns, diagonal = np.zeros((mean.size, dense.size)), np.full(mean.size, scale)
        columns[dense, np.arange(dense.size)], diagonal[dense] = scale, 0
        return cls(mean, dense, columns, diagonal, mean.size * np.log(scale))

    @cached_property
    def rest(self) -> np.ndarray:
        return np.delete(np.arange(self.mean.size), self.dense)

    @property
    def sd(self) -> np.ndarray:
        own = self.mixing.forward**2 @ self.diagonal**2 if self.mixing else self.diagonal**2
        return np.sqrt((self.columns**2).sum(axis=1) + own)

    @property
    def entropy(self) -> float:
        return self.log_determinant + self.mean.size * np.log(2 * np.pi * np.e) / 2

    def points(self, z: np.ndarray) -> np.ndarray:
        points = self.spread(z)
        points += z[..., self.dense] @ self._columns_as_rows
        points += self.mean
        return points

    def spread(self, z: np.ndarray) -> np.ndarray:
        """The part of L·z that comes from the rest."""
        own = z * self.diagonal
        return _times_each(self.mixing.forward, own) if self.mixing else own

    def whitened(self, grads: np.ndarray) -> np.ndarray:
        """Gradients with respect to z."""
        result = (_times_each(self._transposed, grads) if self.mixing else grads) * self.diagonal
        result[..., self.dense] = grads @ self._columns_as_rows.T
        return result

    def standardized(self, points: np.ndarray) -> np.ndarray:
        """The z of each point."""
        offsets = points - self.mean
        leading = offsets[..., self.dense] @ self._inverse.T
        own = offsets - leading @ self.columns.T
        z = (own @ self.mixing.backward.T if self.mixing else own) * self._reciprocals
        z[..., self.dense] = leading
        return z

    def score(self, z: np.ndarray) -> np.ndarray:
        """The gradient of its own log density, with respect to x."""
        result = -z * self._reciprocals
        result = result @ self.mixing.backward if self.mixing else result
        result[..., self.dense] = -(z[..., self.dense] + result @ self.columns) @ self._inverse
        return result

    @cached_property
    def _columns_as_rows(self) -> np.ndarray:
        """BLAS is faster along the long axis."""
        return np.ascontiguousarray(self.columns.T)

    @cached_property
    def _transposed(self) -> sparse.csr_array | None:
        return self.mixing and self.mixing.forward.T.tocsr()

    @cached_property
    def _inverse(self) -> np.ndarray:
        return np.linalg.inv(self.columns[self.dense])

    @cached_property
    def _reciprocals(self) -> np.ndarray:
        return np.divide(1, self.diagonal, out=0 * self.diagonal, where=self.diagonal > 0)

    def narrowed(self, factor: float) -> "Gaussian":
        log_determinant = self.log_determinant + self.mean.size * np.log(factor)
        columns, diagonal = factor * self.columns, factor * self.diagonal
        return replace(self, columns=columns, diagonal=diagonal, log_determinant=log_determinant)

    def balanced_draws(self, rng: np.random.Generator, groups: Sequence[np.ndarray]) -> np.ndarray:
        """Draws of z with the exact means, and the exact covariances that the family has."""
        dense, rest = self.dense, self.rest
        z = rng.standard_normal((dense.size + 10, self.mean.size))
        if dense.size:
            z[:, dense] = linalg.polar(z[:, dense])[0] * len(z) ** 0.5
        for table in groups:
            z[:, table] = np.linalg.qr(z[:, table].swapaxes(0, 1))[0].swapaxes(0, 1)
        if rest.size:
            z[:, rest] /= np.sqrt(np.mean(z[:, rest] ** 2, axis=0))
            z = np.vstack([z, np.where(self.diagonal > 0, -z, z)])
        return np.vstack([z, -z])


def _times_each(matrix: sparse.csr_array, x: np.ndarray) -> np.ndarray:
    """For all rows at once, SciPy would transpose them twice."""
    return matrix @ x if x.ndim == 1 else np.array([matrix @ row for row in x])


class NaturalStep:
    """From whitened gradients at balanced draws. At length 1, it is exact within the family.

    In the coordinates z, the gradients' mean is h, and their regression on z is minus the curvature
    H. The mean moves by H⁻¹·h, and L becomes L·H^(-1/2) (Salimans and Knowles, 2013).
    """

    def __init__(self, q: Gaussian, z: np.ndarray, grads: np.ndarray) -> None:
        self._q, self._rest = q, q.rest
        rest, products = self._rest, np.einsum("ij,ij->j", grads, z)
        slope, curvature = grads.mean(axis=0), -grads.T @ z[:, q.dense] / len(z)
        self._own = np.maximum(abs(products[rest] / len(z)), _LEAST_CURVATURE)
        # How the rest follow the dense entries, and the curvature along those once they do.
        self._following = -curvature[rest] / self._own[:, None]
        reduced = curvature[q.dense] + curvature[rest].T @ self._following
        sizes, self._vectors = linalg.eigh(reduced + reduced.T)
        self._sizes = np.maximum(abs(sizes) / 2, _LEAST_CURVATURE)
        self._slope = self._vectors.T @ (slope[q.dense] + self._following.T @ slope[rest])
        self._own_slope = slope[rest]

    @property
    def promise(self) -> float:
        """The rise in the ELBO that a whole step would bring, if the posterior were Gaussian."""
        sizes, slopes = np.r_[self._sizes, self._own], np.r_[self._slope, self._own_slope]
        return float(np.sum(slopes**2 / sizes + sizes - 1 - np.log(sizes)) / 2)

    def taken(self, length: float, moves_dense: bool = True) -> Gaussian:
        q, rest = self._q, self._rest

        def inverse(sizes: np.ndarray) -> np.ndarray:
            """Low curvature is the least certain, so a short step trusts it less."""
            return length / np.where(sizes < 1, sizes**length, sizes)

        move = np.zeros(q.mean.size)
        move[q.dense] = self._vectors @ (self._slope * inverse(self._sizes)) * moves_dense
        move[rest] = self._own_slope * inverse(self._own) + self._following @ move[q.dense]
        following, diagonal = np.zeros(q.columns.shape), q.diagonal.copy()
        following[rest] = self._following
        columns = q.columns + length * q.spread(following.T).T
        columns = columns @ (self._vectors * self._sizes ** (-length / 2)) @ self._vectors.T
        diagonal[rest] *= self._own ** (-length / 2)
        growth = -length / 2 * np.log(np.r_[self._sizes, self._own]).sum()
        return Gaussian(
            q.points(move), q.dense, columns, diagonal, q.log_determinant + growth, q.mixing
        )
