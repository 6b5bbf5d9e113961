"""What a Jacobian says about a point of a least squares problem."""

import numpy as np
from scipy import linalg

from optrules.minimizing.problem import Point, Problem


class ScaledSvd:
    """The SVD of the Jacobian over the `scales` of its columns. What is not finite counts as 0."""

    def __init__(self, jacobian: np.ndarray) -> None:
        columns = np.where(np.isfinite(jacobian), jacobian, 0)
        norms = np.sqrt(np.vecdot(columns.T, columns.T))
        self.has_effect, self.scales = norms > 0, np.where(norms > 0, norms, 1)
        # With fewer residuals than entries, only the full form has every direction.
        is_wide = len(columns) < len(norms)
        self._u, values, vt = linalg.svd(columns / self.scales, full_matrices=is_wide)
        self.values, self.directions = np.zeros(len(vt)), vt.T
        self.values[: len(values)] = values

    def inverse(self, least: float) -> np.ndarray:
        """The Jacobian's pseudo-inverse, over the singular values above this share of the first."""
        rank = np.count_nonzero(self.values > least * self.values[0])
        scaled = self.directions[:, :rank] / self.values[:rank] / self.scales[:, None]
        return scaled @ self._u[:, :rank].T


class GaussNewton(ScaledSvd):
    """The Gauss-Newton `step` for the entries `free`, and which of them are `flat`.

    `blur` is how far rounding in the residuals moves each entry. It hides a step that `is_lost`.
    The `firm_step` leaves out the directions that may be only the noise of differences.
    """

    def __init__(self, problem: Problem, point: Point, free: np.ndarray, noise: float) -> None:
        assert point.jacobian is not None and point.residuals is not None
        super().__init__(point.jacobian[:, free])
        self.step = self.firm_step = -self.inverse(100 * problem.eps) @ point.residuals
        self.is_exact = point.loss <= noise  # The residuals are only rounding.
        self.flat = ~self.has_effect & (not self.is_exact)
        # A direction that the data do not determine would excuse any step.
        rounding = problem.rounding(point)
        moves = self.inverse(problem.eps**0.75) * rounding
        self.blur = np.sqrt(np.vecdot(moves, moves))
        self.is_lost = (abs(self.step) < 8 * self.blur) & (self.blur < np.inf)
        if problem.is_differenced:  # Only the loss can bear its step out, and noise may hide that.
            self.firm_step = -self.inverse(problem.eps**0.5) @ point.residuals
            gain = np.sum((point.jacobian[:, free] @ self.step) ** 2)
            hidden = 8 * np.linalg.norm(rounding * point.residuals)
            self.is_lost |= gain < min(hidden, 0.1 * np.mean(point.residuals**2))
