"""How far a point is from a minimum, as the length of Newton's step. That is alike in any units."""

from typing import Any, NamedTuple

import numpy as np

from optrules.minimizing.problem import Point, Problem

_MOST_FOR_A_HESSIAN = 200  # Entries. Past that, it is only multiplied with vectors.
_MOST_PRODUCTS = 300


class Distance(NamedTuple):
    """Each entry's step to the minimum, and those along which the loss does not curve up."""

    steps: np.ndarray
    flat: np.ndarray


def free_entries(point: Point, bounds: Any) -> np.ndarray:
    """Those that do not press on a bound."""
    (low, high), x, g = bounds or (-np.inf, np.inf), point.x, point.gradient
    return ~((x <= low) & (g > 0) | (x >= high) & (g < 0) | (low == high))


def distance(problem: Problem, point: Point, sizes: np.ndarray, bounds: Any) -> Distance:
    """The steps are shares of `sizes`."""
    free, eps = np.flatnonzero(free_entries(point, bounds)), float(np.finfo(problem.dtype).eps)
    low, high = bounds or (-np.inf, np.inf)

    def hessian_times(v: np.ndarray) -> np.ndarray:
        """In units of `sizes`, by differences of gradients within the bounds."""
        length, shift = eps ** (1 / 3) / abs(v).max(), np.zeros_like(sizes)
        shift[free] = length * v * sizes[free]
        ahead, behind = (problem(np.clip(point.x + x, low, high)) for x in (shift, -shift))
        taken = (ahead.x - behind.x)[free] / sizes[free] @ v / (v @ v)
        return ((ahead.gradient - behind.gradient) * sizes)[free] / taken

    found = Distance(np.zeros_like(sizes), np.zeros(len(sizes), bool))
    if not len(free):
        return found
    slope = (point.gradient * sizes)[free]
    is_small = len(free) <= _MOST_FOR_A_HESSIAN
    is_linearized = point.jacobian is not None
    if point.jacobian is not None:
        steps, flat = _gauss_newton(point.jacobian[:, free] * sizes[free], point.residuals, eps)
    # Where a column of the Jacobian vanishes, the residuals' own curvature may make a minimum.
    if is_small and (not is_linearized or flat.any() or abs(steps).max() > 1):
        hessian = np.array(list(map(hessian_times, np.eye(len(free)))))
        steps, flat = _newton(hessian, slope, point.loss, eps)
    elif not is_linearized:
        steps, flat = _conjugate_gradients(hessian_times, slope)
    found.steps[free], found.flat[free] = np.nan_to_num(steps, nan=np.inf), flat
    # An entry that is about to meet its bound has only that far to go.
    found.steps[:] = abs(np.clip(found.steps, (low - point.x) / sizes, (high - point.x) / sizes))
    return found


def _gauss_newton(jacobian: np.ndarray, residuals: Any, eps: float) -> Distance:
    norms = np.linalg.norm(jacobian, axis=0)
    divisor = np.where(norms > 0, norms, 1)
    steps = np.linalg.lstsq(jacobian / divisor, -residuals, rcond=100 * eps)[0] / divisor
    return Distance(steps, (norms == 0) & residuals.any())


def _newton(hessian: np.ndarray, slope: np.ndarray, loss: float, eps: float) -> Distance:
    curvatures = np.diag(hessian)
    if not np.isfinite(hessian).all():
        return Distance(np.full_like(slope, np.inf), np.zeros(len(slope), bool))
    if (flat := curvatures <= 0).any():
        return Distance(np.where(slope == 0, 0, np.inf), flat)
    roots = np.sqrt(curvatures)
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2 / roots / roots[:, None])
    pulls = slope / roots @ vectors
    # Along a valley of equal minima, both the slope and the curvature are only rounding.
    stiffness = np.linalg.norm(roots)
    rounding = 16 * eps * stiffness
    left = abs(loss - (pulls**2 / np.maximum(values, eps**0.5)).sum() / 2)
    # But between steep walls, rounding could hide a slope that takes off much of the loss.
    if left <= 1e-3 * abs(loss) + rounding**2 or rounding * stiffness < 0.1 * left:
        pulls[(values < eps**0.5) & (abs(pulls) < rounding)] = 0
    steps = -vectors @ (pulls / np.maximum(abs(values), eps)) / roots
    downward = abs(vectors[:, 0]) * (values[0] < -(eps ** (1 / 3)))
    return Distance(steps, downward > downward.max() / 2)


def _conjugate_gradients(times: Any, slope: np.ndarray) -> Distance:
    steps, residual = np.zeros_like(slope), -slope
    if not slope.any():  # Nothing shows where to look, so try any direction.
        v = np.random.default_rng(0).standard_normal(len(slope))
        return Distance(steps, np.full(len(slope), not v @ times(v) > 0))
    direction = residual
    for _ in range(_MOST_PRODUCTS):
        product, size = times(direction), residual @ residual
        if not (curvature := direction @ product) > 0:
            return Distance(np.where(slope == 0, 0, np.inf), np.zeros(len(slope), bool))
        steps, residual = (
            x + size / curvature * y for x, y in [(steps, direction), (residual, -product)]
        )
        if residual @ residual < 1e-8 * (slope @ slope) or abs(steps).max() > 0.1:
            break
        direction = residual + residual @ residual / size * direction
    return Distance(steps, np.zeros(len(slope), bool))
