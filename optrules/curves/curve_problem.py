"""A curve's weighted, robust residuals, as a problem for Levenberg-Marquardt."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from optrules.curves.differences import Differences
from optrules.curves.models import CurveModel
from optrules.minimizing.problem import Point, Problem

# SciPy's: h(z), h'(z) and h' + 2z·h'', where z is the square of a residual over `f_scale`.
LOSSES: dict[str, Callable[[np.ndarray], tuple[np.ndarray, ...]] | None] = {
    "linear": None,
    "huber": lambda z: (
        np.where(z > 1, 2 * z**0.5 - 1, z),
        np.maximum(z, 1) ** -0.5,
        1.0 * (z < 1 - 1e-6),
    ),
    "soft_l1": lambda z: (2 * z / (1 + (1 + z) ** 0.5), (1 + z) ** -0.5, (1 + z) ** -1.5),
    "cauchy": lambda z: (np.log1p(z), 1 / (1 + z), (1 - z) / (1 + z) ** 2),
    "arctan": lambda z: (np.arctan(z), 1 / (1 + z * z), (1 - 3 * z * z) / (1 + z * z) ** 2),
}


@dataclass
class Observations:
    """`sigma` is None, a vector of SDs, or a covariance's Cholesky factor."""

    x: object
    y: np.ndarray
    sigma: np.ndarray | None

    @property
    def weights(self) -> np.ndarray | float:
        """By how much `weighted` scales an error in one point."""
        if self.sigma is None:
            return 1.0
        return 1 / (self.sigma if self.sigma.ndim == 1 else self.sigma.diagonal())

    def weighted(self, rows: np.ndarray) -> np.ndarray:
        if self.sigma is None:
            return rows
        if self.sigma.ndim == 1:
            return (rows.T / self.sigma).T
        return linalg.solve_triangular(self.sigma, rows, lower=True, check_finite=False)


class CurveProblem(Problem):
    """`model` gives all of the curve at once. Parameters that `may_cancel` out are tested."""

    may_cancel: np.ndarray | None = None  # All may.

    def __init__(self, model: CurveModel, data: Observations, loss: str, f_scale: float) -> None:
        self.model, self._data, self._loss, self._f_scale = model, data, LOSSES[loss], f_scale
        self._y = data.y.ravel()

    def __call__(self, x: np.ndarray) -> Point:
        r, jacobian = self._linearized(x)
        if self._loss:
            r, factor = self._softened(r)
            jacobian *= factor[:, None]
        return Point(x, float(r @ r), 2 * (r @ jacobian), r, jacobian)

    @property
    def is_differenced(self) -> bool:
        return not self.model.is_exact

    def loss_at(self, x: np.ndarray) -> float:
        return float(np.sum(self.residuals_at(x) ** 2))

    def residuals_at(self, x: np.ndarray) -> np.ndarray:
        self.evaluations += 1
        r = self._data.weighted(self.curve(x) - self._y)
        return self._softened(r)[0] if self._loss else r

    def gradient_at(self, x: np.ndarray) -> Point:
        self.evaluations += 1
        return self(x)

    def with_lasting_slopes(self, point: Point, noise: float = 0) -> Point | None:
        """A robust loss has a bend of its own, which is no cusp in the curve."""
        if not self._loss:
            return super().with_lasting_slopes(point, noise)
        plain = CurveProblem(self.model, self._data, "linear", 1)
        plain.bounds, plain.differences = self.bounds, self.differences
        found = plain.with_lasting_slopes(plain(point.x), (point.loss / self._y.size) ** 0.5)
        if found is None or found.residuals is None:
            return None
        return point._replace(jacobian=self._softened(found.residuals)[1][:, None] * found.jacobian)

    def is_faithful(self, x: np.ndarray) -> bool:
        """Whether it has been the curve of a plain call of `f`."""
        return self.model.is_faithful(x)

    def curve(self, x: np.ndarray) -> np.ndarray:
        return self._flat(self.model(x))

    def slopes(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The curve and its Jacobian. Where that is not known, or is 0·∞, it takes differences."""
        free = np.less(*self.bounds)
        found = self.model.with_slopes(x, free) if self.model.is_exact else None
        curve = self.curve(x) if found is None else self._flat(found.value)
        columns = np.zeros((len(x), *self._data.y.shape))
        if found is None:
            self.differences.follow_noise(x, curve)
            self.eps = max(math.ulp(1), self.differences.noise.share)
        for i in np.flatnonzero(free).tolist():  # A branch in `f` may have left one out.
            columns[i] = np.nan if found is None else found.slopes.get(i, np.nan)
        columns, rounding = columns.reshape(len(x), -1), self._least_change(curve)
        for i, square in enumerate(np.vecdot(columns, columns).tolist()):
            if not math.isfinite(square):
                differences = self.differences.slope(x, curve, i)
                if not np.isfinite(differences).all():
                    differences = self.chord(self.curve, x, curve, i)
                columns[i] = np.where(np.isfinite(columns[i]), columns[i], differences)
            elif 0 < square**0.5 * abs(x[i]) < rounding and self._cancels(x, curve, i):
                columns[i] = 0
        return curve, columns.T

    def _cancels(self, x: np.ndarray, curve: np.ndarray, i: int) -> bool:
        """A parameter that cancels out leaves a column of rounding errors."""
        if self.may_cancel is not None and not self.may_cancel[i]:
            return False
        far = self.differences.moved(x, i, max(abs(x[i]), 1))[1]
        return bool(np.linalg.norm(far - curve) < self._least_change(curve))

    def rounding(self, point: Point) -> np.ndarray:
        return np.maximum(super().rounding(point), self.rounding_of_curve(point.x))

    def rounding_of_curve(self, x: np.ndarray) -> np.ndarray:
        return self.eps * abs(self.curve(x)) * self._data.weights

    @cached_property
    def differences(self) -> Differences:
        return Differences(self.curve, self.bounds, self._data.weights)

    def _least_change(self, values: np.ndarray) -> float:
        """The norm of a change that is surely more than rounding."""
        return 8 * self.eps * math.sqrt(values @ values)

    def information(self, point: Point) -> np.ndarray:
        """J such that JᵀJ is the curvature of half the loss, as SciPy takes it."""
        if point.jacobian is None or (self._loss and len(point.jacobian) != len(self._y)):
            point = self(point.x)
        assert point.jacobian is not None
        if not self._loss:
            return point.jacobian
        r = self._data.weighted(self.curve(point.x) - self._y)
        curvatures = np.maximum(self._loss((r / self._f_scale) ** 2)[2], self.eps)
        return point.jacobian * (np.sqrt(curvatures) / self._softened(r)[1])[:, None]

    def _flat(self, values: np.ndarray | float) -> np.ndarray:
        if np.shape(values) == self._y.shape:
            return np.asarray(values)
        return np.full(self._data.y.shape, values).ravel()

    def _linearized(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        curve, jacobian = self.slopes(x)
        return self._data.weighted(curve - self._y), self._data.weighted(jacobian)

    def _softened(self, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Residuals whose squares are the robust loss, and their slopes by the plain ones."""
        assert self._loss is not None
        z = np.maximum((r / self._f_scale) ** 2, 1e-200)
        value, slope, _ = self._loss(z)
        shrinking = np.sqrt(value / z)
        return r * shrinking, slope / shrinking
