"""Finds the entries at which the gradient jumps, as that of |w| does at 0."""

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
