"""Quadratic models of the loss at a point. Their steps are alike in any units."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optrules.minimizing.gauss_newton import GaussNewton
from optrules.minimizing.hessian import Hessian
from optrules.minimizing.problem import NOISE, Point, Problem

_ALWAYS_DENSE, _NEVER_DENSE = 20, 500  # Entries.
_LEAST_PRODUCTS, _SHRUNK = 500, 1e-3


class Direction(NamedTuple):
    """A vector in units of the sizes, and the entries along which the loss does not curve up."""

    vector: np.ndarray
    flat: np.ndarray


class Quadratic:
    """The model over the entries `free`. Each part is computed only if it is asked for.

    `noise` is the loss's rounding, to which the run's `fall` adds. The run's `steps` set how much
    work is in proportion.
    Entries whose step `is_lost` in rounding have larger `sizes`, so that differences can see them.
    """

    def __init__(
        self,
        problem: Problem,
        point: Point,
        free: np.ndarray,
        sizes: np.ndarray,
        noise: float,
        fall: float,
        steps: int,
    ) -> None:
        self._linear = None if point.jacobian is None else GaussNewton(problem, point, free, noise)
        self.sizes, self.is_lost = sizes.copy(), np.zeros(len(sizes), bool)
        if linear := self._linear:
            least = np.where(linear.is_lost, linear.blur / problem.eps**0.5, 0)
            self.sizes[free], self.is_lost[free] = np.maximum(sizes[free], least), linear.is_lost
        noise += NOISE * problem.eps * fall
        self._hessian = Hessian(problem, point, free, self.sizes, noise)
        self._point, self._free, self._sizes, self._eps = point, free, self.sizes[free], problem.eps
        self._slope = point.gradient[free] * self._sizes
        self._rng, self._most_products = np.random.default_rng(0), max(_LEAST_PRODUCTS, steps)
        most_dense = min(max(steps, _ALWAYS_DENSE), _NEVER_DENSE)
        self._is_dense = len(free) <= most_dense or point.jacobian is not None
        self._matrix: np.ndarray | None = None

    def newton(self, is_last: bool) -> Direction:
        """The step to the model's minimum. The `is_last` check of a run may cost more."""
        if self._linear:
            step = self._linear.firm_step if is_last else self._linear.step
            found = Direction(step / self._sizes, self._linear.flat)
            # Where a column vanishes, the residuals' own curvature may make a minimum.
            if not (found.flat.any() or (is_last and abs(found.vector).max() > 1)):
                return found
        return self.by_hessian()

    def by_hessian(self) -> Direction:
        """Newton's own step, with the residuals' curvature too."""
        if self._is_dense:
            self._matrix = self._hessian.matrix(central=True)
            return _newton(self._matrix, self._slope, self._point.loss, self._eps)
        scales, norms = self._balance
        pull = -self._slope / self._sizes * scales
        step, _ = self._solve(pull, 1e-4 * np.linalg.norm(pull))
        return Direction(step * scales / self._sizes, norms == 0)

    def is_like_gauss_newton(self) -> bool:
        """Whether the residuals' own curvature is too weak beside JᵀJ to make a saddle.

        Powers of their ratio must shrink a random vector, which a ratio of 1 or more seldom allows.
        """
        linear, residuals, loss = self._linear, self._point.residuals, self._point.loss
        if linear is None or residuals is None:
            return False
        if linear.is_exact:
            return True
        if not linear.values[-1] > self._eps**0.25:  # Differences would be too rough to tell.
            return False
        units = linear.scales * self._sizes * np.sqrt(2 * loss / (residuals @ residuals))
        root = linear.directions / linear.values / units[:, None]
        v = self._rng.standard_normal(len(units))
        for _ in range(4):
            v = root.T @ self._hessian.along(root @ v) - v
            if not (size := np.linalg.norm(v)) < 1 + len(v) ** 0.5 / 4 or size < _SHRUNK:
                break
        return bool(size < _SHRUNK)

    def softest(self) -> Direction:
        """The direction in which the loss curves up the least."""
        if self._is_dense:
            if self._matrix is None:
                self._matrix = self._hessian.matrix(central=False)
            return _lowest_eigenvectors(self._matrix, self._rng, self._eps)
        # Conjugate gradients cannot shrink the part of a residual that has negative curvature, so
        # solving for a random vector finds such a direction or rules it out (Royer et al., 2020).
        scales, norms = self._balance
        solution, downward = self._solve(self._rng.standard_normal(len(scales)), 1e-3)
        vector = solution if downward is None else downward
        flat = (norms == 0) | (downward is not None) & (abs(vector) > abs(vector).max() / 2)
        return Direction(vector * scales / self._sizes, flat)

    def weakest(self) -> np.ndarray:
        """As `softest`, but by the entries' sizes. That shows a curvature that is only rounding."""
        if self._matrix is not None:
            return np.linalg.eigh(np.nan_to_num(self._matrix, posinf=0, neginf=0))[1][:, 0]
        scales, norms = self._balance
        return np.eye(1, len(scales), int(np.argmin(norms * (self._sizes / scales) ** 2)))[0]

    @cached_property
    def _balance(self) -> tuple[np.ndarray, np.ndarray]:
        return self._hessian.balanced(self._rng)

    def _solve(self, target: np.ndarray, error: float) -> tuple[np.ndarray, np.ndarray | None]:
        scales, norms = self._balance
        # Less curvature than this is lost in the products' own errors.
        least = 4 * self._eps**0.4 * norms.max()

        def times(v: np.ndarray) -> np.ndarray:
            return self._hessian.times(v, scales)

        return _conjugate_gradients(times, target, error, least, self._most_products)


def _newton(hessian: np.ndarray, slope: np.ndarray, loss: float, eps: float) -> Direction:
    curvatures = np.diag(hessian)
    if not np.isfinite(hessian).all():
        return Direction(np.full_like(slope, np.inf), np.zeros(len(slope), bool))
    if (flat := curvatures <= 0).any():
        return Direction(np.where(slope == 0, 0, -np.inf * slope), flat)
    roots = np.sqrt(curvatures)
    values, vectors = np.linalg.eigh(hessian / roots / roots[:, None])
    pulls = slope / roots @ vectors
    # Along a valley of equal minima, both the slope and the curvature are only rounding.
    stiffness = np.linalg.norm(roots)
    rounding = 16 * eps * stiffness
    left = abs(loss - (pulls**2 / np.maximum(values, eps**0.5)).sum() / 2)
    # But between steep walls, rounding could hide a slope that takes off much of the loss.
    if left <= 1e-3 * abs(loss) + rounding**2 or rounding * stiffness < 0.1 * left:
        pulls[(values < eps**0.5) & (abs(pulls) < rounding)] = 0
    return Direction(-vectors @ (pulls / np.maximum(abs(values), eps)) / roots, flat)


def _lowest_eigenvectors(hessian: np.ndarray, rng: np.random.Generator, eps: float) -> Direction:
    """A mix of all that have no upward curvature, so that one move breaks every symmetry."""
    hessian = np.where(np.isfinite(hessian), hessian, 0)
    curvatures = abs(np.diag(hessian))
    roots = np.sqrt(np.where(curvatures > 0, curvatures, abs(hessian).max(axis=0)))
    roots[roots == 0] = 1
    values, vectors = np.linalg.eigh(hessian / roots / roots[:, None])
    is_downward = values[0] < -16 * eps ** (1 / 3)
    chosen = values <= (values[0] / 2 if is_downward else max(values[0], eps**0.5))
    vector = vectors[:, chosen] @ rng.standard_normal(chosen.sum())
    return Direction(vector / roots, is_downward & (abs(vector) > abs(vector).max() / 2))


def _conjugate_gradients(
    times: Callable[[np.ndarray], np.ndarray],
    target: np.ndarray,
    error: float,
    least: float,
    most: int,
) -> tuple[np.ndarray, np.ndarray | None]:
    """x with (H + least)·x = target, and a direction of negative curvature if that cut it short."""
    x, residual, direction = np.zeros_like(target), target, target
    for _ in range(most):
        if (size := residual @ residual) <= error**2:
            break
        product = times(direction) + least * direction
        curvature = direction @ product
        x = x + size / abs(curvature) * direction
        if not curvature > 0:
            return x, direction
        residual = residual - size / curvature * product
        direction = residual + residual @ residual / size * direction
    return x, None
