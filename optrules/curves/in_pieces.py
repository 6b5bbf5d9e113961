"""A curve of many points, in pieces that fit the processor's cache."""

from collections.abc import Callable, Iterable

import numpy as np

from optrules.curves.curve_problem import CurveProblem, Observations
from optrules.minimizing.cusps import cusps
from optrules.minimizing.problem import Point, Problem

_PIECE, _LEAST_POINTS = 12_288, 16_000


class InPieces(Problem):
    """Its points have a short stand-in for the residuals, with the same JᵀJ, Jᵀr and rᵀr."""

    def __init__(self, whole: CurveProblem, pieces: list[CurveProblem], size: float) -> None:
        """`size` is the norm of the weighted data."""
        self.start, self.labels, self.bounds = whole.start, whole.labels, whole.bounds
        self._whole, self._pieces, self._size = whole, pieces, size
        self._steepest: dict[bytes, set[int]] = {}  # By point, the piece for each parameter.

    @classmethod
    def of(
        cls, whole: CurveProblem, data: Observations, make: Callable[[Observations], CurveProblem]
    ) -> "InPieces | None":
        """None unless there are many points, and each one's value depends on its own x alone."""
        x, y, sigma = data.x, data.y, data.sigma
        is_aligned = np.shape(y) == getattr(x, "shape", ())[-1:] and (
            sigma is None or sigma.ndim == 1
        )
        if not isinstance(x, np.ndarray) or not is_aligned or len(y) <= _LEAST_POINTS:
            return None
        cuts = [slice(i, i + _PIECE) for i in range(0, len(y), _PIECE)]
        parts = [Observations(x[..., i], y[i], None if sigma is None else sigma[i]) for i in cuts]
        try:
            found = cls(whole, list(map(make, parts)), float(np.linalg.norm(data.weighted(y))))
            return found if found.is_faithful(whole.start) else None
        except Exception:  # `f` needs all of x.
            return None

    def __call__(self, x: np.ndarray) -> Point:
        gram, pull, loss, diagonals = np.zeros((len(x), len(x))), np.zeros(len(x)), 0.0, []
        for point in (piece(x) for piece in self._pieces):
            assert point.jacobian is not None
            gram += (own := point.jacobian.T @ point.jacobian)
            diagonals.append(own.diagonal().copy())
            pull, loss = pull + point.gradient / 2, loss + point.loss
        self._steepest[x.tobytes()] = set(np.argmax(diagonals, axis=0).tolist())
        if not np.isfinite(loss + gram.sum()):
            return Point(x, loss, np.nan * pull)
        if any(sizes := [piece.differences.size for piece in self._pieces]):
            noises = [piece.eps for piece in self._pieces]
            self.eps = self._whole.eps = np.average(noises, weights=sizes)
        # A peak has no effect on the pieces that are far from it, and those need not test that.
        is_faint = np.sqrt(gram.diagonal()) * abs(x) < 1e-9 * self._size
        for piece in self._pieces:
            piece.may_cancel = is_faint
        # JᵀJ is several times faster to factor than J, but it loses twice as many digits.
        free = np.flatnonzero(np.less(*self.bounds))
        norms = np.sqrt(gram.diagonal()[free]) + 1e-150
        values, vectors = np.linalg.eigh(gram[np.ix_(free, free)] / norms / norms[:, None])
        if not values.min(initial=1) > 1e-8:
            points = (piece(x) for piece in self._pieces)
            factor = _triangle(np.c_[each.jacobian, each.residuals] for each in points)
            return Point(x, loss, 2 * pull, factor[:, -1], factor[:, :-1])
        r, jacobian = np.zeros(len(x) + 1), np.zeros((len(x) + 1, len(x)))
        jacobian[np.ix_(free, free)] = (vectors * values**0.5).T * norms
        r[free] = pull[free] / norms @ vectors / values**0.5
        r[-1] = np.sqrt(np.maximum(loss - r @ r, 0))
        return Point(x, loss, 2 * pull, r, jacobian)

    @property
    def is_differenced(self) -> bool:
        return any(piece.is_differenced for piece in self._pieces)

    def loss_at(self, x: np.ndarray) -> float:
        self.evaluations += 1
        return sum(piece.loss_at(x) for piece in self._pieces)

    def residuals_at(self, x: np.ndarray) -> np.ndarray:
        return np.append(0 * x, self.loss_at(x) ** 0.5)

    def gradient_at(self, x: np.ndarray) -> Point:
        self.evaluations += 1
        return self(x)

    def with_lasting_slopes(self, point: Point, noise: float = 0) -> Point | None:
        """Only the residuals themselves show a cusp."""
        slopes = (self._pieces[i].slopes(point.x)[1] for i in self._steepest[point.x.tobytes()])
        has_one = any(map(cusps, slopes))
        return self._whole.with_lasting_slopes(self._whole(point.x)) if has_one else None

    def rounding(self, point: Point) -> np.ndarray:
        largest = max(piece.rounding_of_curve(point.x).max() for piece in self._pieces)
        return np.maximum(super().rounding(point), largest)

    def is_faithful(self, x: np.ndarray) -> bool:
        joined = np.concatenate([piece.curve(x) for piece in self._pieces])
        is_whole = np.allclose(joined, self._whole.curve(x), 1e-12, 0, equal_nan=True)
        is_faithful = is_whole and self._pieces[0].is_faithful(x)
        if is_faithful:
            self._whole.model.is_exact = not self.is_differenced
        return is_faithful


def _triangle(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """R of the QR factors of these blocks of rows."""
    return np.linalg.qr(np.vstack([np.linalg.qr(x, mode="r") for x in blocks]), mode="r")
