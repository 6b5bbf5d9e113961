"""Finds kinks, where a slope jumps as that of |w| does, and cusps, where it soars as in √w."""

import numpy as np

from optrules.minimizing.problem import Point, Problem

_PROBES = 20  # Each shows a kink that two entries share with a chance of one half.


def kinks(problem: Problem, point: Point, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which entries have a kink within their radius, and which of them are at a minimum there."""
    rng, (low, high) = np.random.default_rng(0), problem.bounds
    # A bound would cut the probes short, and look like a kink.
    inside = (low < point.x - 2 * radii) & (point.x + 2 * radii < high)
    radii = radii * inside

    def gradient_after(shift: np.ndarray) -> np.ndarray:
        return problem.gradient_at(np.clip(point.x + shift, low, high)).gradient

    def random_shift() -> np.ndarray:
        return radii * rng.choice([-1, 1], len(radii)) * rng.uniform(0.5, 1, len(radii))

    def jumps(shift: np.ndarray) -> np.ndarray:
        far_behind, behind, ahead, far_ahead = (gradient_after(x * shift) for x in (-2, -1, 1, 2))
        return abs(ahead - behind) > 8 * (abs(far_ahead - ahead) + abs(behind - far_behind))

    kinked = jumps(random_shift()) & inside
    if not kinked.any():
        return kinked, kinked
    # Rounding makes jumps too, but not twice in the same entry.
    kinked &= jumps(random_shift())
    lowest = kinked.copy()
    for _ in range(_PROBES):
        if lowest.any():
            shift = random_shift()
            lowest &= gradient_after(shift) * shift > 0
    return kinked, lowest


def cusps(jacobian: np.ndarray) -> np.ndarray:
    """The columns that may have one: a few entries stand far above all the others."""
    shares = abs(jacobian) / abs(jacobian).max(axis=0)
    next_largest = np.where(shares < 0.5, shares, 0).max(axis=0)
    return np.flatnonzero((next_largest > 0) & (next_largest < 0.25))


def with_lasting_slopes(problem: Problem, point: Point) -> Point | None:
    """A column that does not last for one standard error becomes the chord over one that does.

    It is None if all last.
    """
    if point.jacobian is None or not (in_full := problem.for_cusps(point)):
        return None
    problem, point = in_full
    x, r, jacobian = point.x, point.residuals, point.jacobian
    assert r is not None and jacobian is not None
    for i in cusps(jacobian).tolist():
        noise = max(np.mean(r**2) ** 0.5, 1e3 * problem.rounding(point).max())
        for share in [0.5] + [0.9] * 20:
            slope = np.linalg.norm(jacobian[:, i])
            chord = problem.chord(problem.residuals_at, x, r, i, noise / slope)
            if not 0 < np.linalg.norm(chord) < share * slope:
                break
            jacobian = np.where(np.arange(len(x)) == i, chord[:, None], jacobian)
    return None if jacobian is point.jacobian else point._replace(jacobian=jacobian)
