"""Straightens funnels: the unknowns' spread and centre follow the few that set their scale."""

import math
from dataclasses import dataclass, replace

import numpy as np

from optrules.variational.density import Density
from optrules.variational.gaussian import Gaussian

_MOST_GLOBALS, _LEAST_SHARE, _LEAST_GAIN, _TRIAL_DRAWS = 12, 0.2, 0.3, 4


@dataclass(frozen=True)
class Funnel:
    """A map from u to a Gaussian's z, which leaves the entries `scales` as they are.

    With t those entries, each other one follows dz/dt = shifts + rates·z, less the part of that
    which the Gaussian has. This covers the centred form, the non-centred one and those between.
    """

    scales: np.ndarray
    rates: np.ndarray
    shifts: np.ndarray

    def forward(self, u: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """z, and what `backward` needs."""
        t = u[..., self.scales]
        growth, shift = t @ self.rates + 1e-9, t @ self.shifts
        rise = np.expm1(growth)
        excess, stretched = rise / growth - 1, u + u * rise
        return stretched + shift * excess, (growth, shift, rise, excess, stretched)

    def backward(
        self, slope: np.ndarray, parts: tuple[np.ndarray, ...]
    ) -> tuple[float, np.ndarray]:
        """The log of the map's Jacobian, and the whole gradient with respect to u."""
        growth, shift, rise, excess, stretched = parts
        by_growth = slope * (stretched + shift * (rise - excess) / growth) + 1
        result = slope + slope * rise
        result[self.scales] += self.rates @ by_growth + self.shifts @ (slope * excess)
        return growth.sum(), result


def funnel_of(
    density: Density, q: Gaussian, rng: np.random.Generator
) -> tuple[Gaussian, Funnel | None]:
    """The same Gaussian in the coordinates that its funnel needs, if it has one.

    Along a scale, the others' slopes change by 2·rates·z. The rates' matrices are made as nearly
    diagonal as one rotation can.
    """
    q, count = _with_globals_first(density, q)
    leading, others, rest = q.dense[:count], q.dense[count:], q.rest

    def changes(entry: int, z: np.ndarray) -> np.ndarray:
        step = 0.25 * (np.arange(q.mean.size) == entry)
        above, below = (q.whitened(density(q.points(z + x))[1]) for x in (step, -step))
        return np.nan_to_num(above - below, posinf=0, neginf=0)  # So that it is rates·z.

    z = q.balanced_draws(rng)
    z[:, leading] = 0
    few, is_local = z[:_TRIAL_DRAWS], z[0] != 0
    # The share of a scale's curvature that comes from the funnel, and not from its marginal.
    shares = [2 * np.sum(changes(i, few)[:, is_local] ** 2) / len(few) for i in leading]
    scales = leading[np.array(shares) > _LEAST_SHARE]
    if not scales.size:
        return q, None
    found = np.array([changes(i, z) for i in scales])
    rates = np.zeros((scales.size, q.mean.size))
    rates[:, rest] = np.mean(found[..., rest] * z[:, rest], axis=1)
    matrices = z[:, others].T @ found[..., others] / len(z)
    blend = np.tensordot(rng.uniform(0.5, 1.5, scales.size), matrices, 1)
    vectors = np.linalg.eigh(blend + blend.T)[1]
    rates[:, others] = (vectors * (matrices @ vectors)).sum(axis=1)
    q = replace(q, columns=np.hstack([q.columns[:, :count], q.columns[:, count:] @ vectors]))
    # How far the others move with each scale, in their own units.
    moves = q.columns[:, np.isin(q.dense, scales)].T.copy()
    moves[:, leading] = 0
    shifts = q.standardized(q.mean + moves)
    shifts[:, leading] = 0
    each = [Funnel(*(x[[k]] for x in (scales, rates, shifts))) for k in range(scales.size)]
    kept = [_helps(density, q, x, rng) for x in each]
    return q, Funnel(scales[kept], rates[kept], shifts[kept]) if any(kept) else None


def _helps(density: Density, q: Gaussian, funnel: Funnel, rng: np.random.Generator) -> bool:
    """Whether it fits the posterior better far out, on both sides of its one scale."""
    for side in (-3, 3):
        u = rng.standard_normal((20, q.mean.size))
        u = np.vstack([u, -u])
        u[:, funnel.scales] = side
        bent, straight = (density(q.points(z))[0].mean() for z in (funnel.forward(u)[0], u))
        if not bent + side * funnel.rates.sum() > straight + _LEAST_GAIN:
            return False
    return True


def _with_globals_first(density: Density, q: Gaussian) -> tuple[Gaussian, int]:
    """The smallest variables' entries then depend on their own z alone. Also how many they are."""
    sizes = np.array([math.prod(shape) for shape in density.shapes.values()])
    totals = np.cumsum(np.sort(sizes))
    count = min(totals[totals <= min(_MOST_GLOBALS, totals[-1] - 1)].max(initial=0), q.dense.size)
    dense = q.dense[np.argsort(np.repeat(sizes, sizes)[q.dense], kind="stable")]
    dense[:count] = dense[:count][np.argsort(~density.is_transformed[dense[:count]], kind="stable")]
    rotation = np.linalg.qr(q.columns[dense].T)[0]
    return replace(q, dense=dense, columns=q.columns @ rotation), int(count)
