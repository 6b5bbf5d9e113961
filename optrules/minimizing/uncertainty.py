"""The errors of a fit's parameters, from the curvature at its minimum."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from optrules.graph import Shape
from optrules.minimizing.gauss_newton import ScaledSvd
from optrules.minimizing.hessian import Hessian
from optrules.minimizing.kinks import kinks
from optrules.minimizing.problem import Point, Problem

FIXED, ON_A_BOUND, UNDETERMINED = "fixed", "on a bound", "not determined by the data"
ON_A_KINK = "on a kink"
_STRONG, _MOST_PAIRS = 0.8, 5


@dataclass
class Uncertainty:
    """`root` times its transpose is the covariance, apart from the directions that are `open`.

    Those are unit columns, in units of 1 / `scales`. `freedom` is for Student's t.
    """

    shapes: dict[str, Shape]
    x: np.ndarray
    notes: np.ndarray
    root: np.ndarray
    open: np.ndarray
    scales: np.ndarray
    freedom: float = math.inf
    reduced_chi_square: float | None = field(default=None)
    trusted: int | None = None  # So many columns of `root` suit slopes at other points.

    @cached_property
    def covariance(self) -> np.ndarray:
        # On one array, MKL wakes its threads at any size, which on busy cores takes milliseconds.
        found = self.root @ self.root.T.copy()
        found = (found + found.T) / 2
        for note, variance in [(ON_A_BOUND, np.nan), (ON_A_KINK, np.nan), (UNDETERMINED, np.inf)]:
            chosen = self.notes == note
            found[chosen] = found[:, chosen] = np.nan
            found[chosen, chosen] = variance
        return found

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(self.covariance.diagonal())

    @property
    def correlation(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.covariance / self.errors / self.errors[:, None]

    @property
    def labels(self) -> list[str]:
        places = ((name, i) for name, shape in self.shapes.items() for i in np.ndindex(shape))
        return [name + (str(list(i)) if i else "") for name, i in places]

    def along(self, slopes: np.ndarray) -> np.ndarray:
        """The error of each quantity whose gradient is a row."""
        scaled = slopes / self.scales
        is_open = np.linalg.norm(scaled @ self.open, axis=1) > 1e-6 * np.linalg.norm(scaled, axis=1)
        errors = np.linalg.norm(slopes @ self.root[:, : self.trusted], axis=1)
        return np.where(is_open, np.inf, errors)

    def table(self) -> list[str]:
        labels, correlation = self.labels, np.nan_to_num(np.triu(self.correlation, 1))
        width = max(map(len, labels))
        rows = zip(labels, self.x, self.errors, self.notes, strict=True)
        lines = [
            f"{label:<{width}}  " + (f"{x:.6g} ({note})" if note else _rounded(x, error))
            for label, x, error, note in rows
        ]
        if self.reduced_chi_square is None:
            lines.append("The errors take the loss to be a negative log likelihood.")
        else:
            lines.append(f"Reduced χ²: {self.reduced_chi_square:.4g}")
        pairs = sorted(np.argwhere(abs(correlation) > _STRONG), key=lambda x: -abs(correlation[*x]))
        if strong := [f"{labels[i]} and {labels[j]} {correlation[i, j]:+.3f}" for i, j in pairs]:
            lines.append(f"Strong correlations: {', '.join(strong[:_MOST_PAIRS])}")
        return lines


def from_jacobian(
    problem: Problem,
    shapes: dict[str, Shape],
    x: np.ndarray,
    jacobian: np.ndarray,
    squares: float,
    count: int,
    *,
    is_absolute: bool = False,
) -> Uncertainty:
    """Unless `is_absolute`, the `count` residuals' variance is estimated from their `squares`."""
    notes, free = _notes(problem, x)
    svd = ScaledSvd(jacobian[:, free])
    freedom = count - int(np.sum(notes != FIXED))
    reduced = squares / freedom if freedom > 0 else math.inf
    variance = 1 if is_absolute else reduced
    # With no point to spare, or no finite fit, nothing is determined.
    least = (
        problem.eps ** (0.5 if problem.is_differenced else 0.75)
        if variance < math.inf
        else math.inf
    )
    # A direction may be real though too weak to measure. If it is noise, it adds a little.
    faintest = 64 * math.ulp(1) if variance < math.inf else math.inf
    found = _assembled(shapes, x, notes, svd.scales, svd.values, svd.directions, least, faintest)
    found.trusted = int(np.sum(svd.values > least)) if problem.is_differenced else None
    found.root *= variance**0.5 if variance < math.inf else 0
    found.freedom, found.reduced_chi_square = math.inf if is_absolute else max(freedom, 1), reduced
    return found


def from_hessian(problem: Problem, shapes: dict[str, Shape], point: Point) -> Uncertainty:
    """For a negative log likelihood. The first differences find the right lengths for the next."""
    notes, free = _notes(problem, point.x)
    sizes = np.where(point.x == 0, 1, abs(point.x))
    matrix, noise = np.zeros((len(free), len(free))), problem.noise(point)
    for _ in range(3 if len(free) else 0):
        matrix = Hessian(problem, point, free, sizes, noise).matrix(central=True)
        matrix = np.nan_to_num(matrix / sizes[free] / sizes[free, None], posinf=0, neginf=0)
        errors = np.where(matrix.diagonal() > 0, abs(matrix.diagonal()) ** -0.5, 1)
        if (errors < 100 * sizes[free]).all():
            break
        sizes[free] = np.maximum(sizes[free], errors)
    scales = np.where(matrix.diagonal() > 0, abs(matrix.diagonal()) ** 0.5, 1)
    # The differences may have crossed a kink, or stopped just short of it.
    _, is_on_kink = kinks(problem, point, problem.eps ** (1 / 3) * sizes * (notes == ""))
    is_smooth = ~(_has_false_curvature(problem, point, free, 1 / scales) | is_on_kink[free])
    notes[free[~is_smooth]] = ON_A_KINK
    matrix, scales = matrix[np.ix_(is_smooth, is_smooth)], scales[is_smooth]
    values, directions = np.linalg.eigh(matrix / scales / scales[:, None])
    roots = np.sqrt(np.maximum(values, 0))
    least = problem.eps**0.25
    return _assembled(shapes, point.x, notes, scales, roots, directions, least, least)


def _has_false_curvature(
    problem: Problem, point: Point, free: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """A jump in the gradient passes for a huge curvature, which does not last for one error."""
    found = np.zeros(len(free), bool)
    for j in np.flatnonzero(errors < 0.01 * np.maximum(abs(point.x[free]), 1)):
        shift = errors[j] * (np.arange(len(point.x)) == free[j])
        left, right = (
            problem.gradient_at(np.clip(point.x + side, *problem.bounds))
            for side in (-shift, shift)
        )
        rise, span = (right.gradient - left.gradient)[free[j]], (right.x - left.x)[free[j]]
        found[j] = rise < 0.05 * span / errors[j] ** 2
    return found


def _notes(problem: Problem, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Also the entries that have none so far."""
    (low, high), notes = problem.bounds, np.full(len(x), "", object)
    held = x.astype(problem.dtype)
    notes[(held <= low.astype(held.dtype)) | (held >= high.astype(held.dtype))] = ON_A_BOUND
    notes[low == high] = FIXED
    return notes, np.flatnonzero(notes == "")


def _assembled(
    shapes: dict[str, Shape],
    x: np.ndarray,
    notes: np.ndarray,
    scales: np.ndarray,
    sizes: np.ndarray,
    directions: np.ndarray,
    least: float,
    faintest: float,
) -> Uncertainty:
    """A direction is open unless its size is above `least`. Above `faintest`, it adds to errors."""
    free, is_known = np.flatnonzero(notes == ""), sizes > least
    all_scales, whole = np.ones(len(x)), np.zeros((len(x), len(sizes)))
    all_scales[free], whole[free] = scales, directions
    notes[np.linalg.norm(whole[:, ~is_known], axis=1) > min(least**0.5, 0.01)] = UNDETERMINED
    root = whole[:, sizes > faintest] / sizes[sizes > faintest] / all_scales[:, None]
    return Uncertainty(shapes, x, notes, root, whole[:, ~is_known], all_scales)


def _rounded(value: float, error: float) -> str:
    """To the error's second digit."""
    if not 0 < error < math.inf:
        return f"{value:.6g} ± {error:g}"
    digits = math.floor(math.log10(max(abs(value), error))) - math.floor(math.log10(error)) + 2
    return f"{value:#.{min(digits, 15)}g}".removesuffix(".") + f" ± {error:#.2g}".removesuffix(".")
