"""The linear least squares problem at a point that has a Jacobian."""

import numpy as np
from scipy import linalg


class LinearFit:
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

    def moves(self, errors: np.ndarray, least: float) -> np.ndarray:
        """How far independent errors of these sizes in the residuals move each entry."""
        parts = self.inverse(least) * errors
        found = np.sqrt(np.vecdot(parts, parts))
        return np.where(np.isfinite(found), found, 0)
