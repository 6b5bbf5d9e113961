"""Straightens funnels: the unknowns' spread and centre follow the few that set their scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from optrules.variational.density import Density
from optrules.variational.gaussian import Gaussian
from optrules.variational.group_effects import groups_among, within_groups

_MOST_GLOBALS, _LEAST_SHARE, _LEAST_GAIN, _TRIAL_DRAWS, _MOST_WIDENING = 12, 0.2, 0.3, 4, 4
Corrected = tuple[float, np.ndarray]


@dataclass(frozen=True)
class Funnel:
    """A map from u to a Gaussian's z, which leaves the entries `scales` as they are.

    With t those entries, each other one follows dz/dt = shifts + rates·z, less the part of that
    which the Gaussian has. This covers the centred form, the non-centred one and those between.
    Then one entry of each of the `pairs` within a group gains t·shears times the other.
    """

    scales: np.ndarray
    rates: np.ndarray
    shifts: np.ndarray
    shears: np.ndarray
    pairs: np.ndarray

    def forward(self, u: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], Corrected]]:
        """z, and what turns a slope there into the log Jacobian and the whole slope along u."""
        t, (first, second) = u[self.scales], self.pairs
        growth, shift = t.dot(self.rates) + 1e-9, t.dot(self.shifts)
        rise = np.expm1(growth)
        excess, factor = rise / growth - 1, rise + 1
        stretched = u * factor
        z = stretched + shift * excess
        if first.size:
            shear, firsts = t.dot(self.shears), stretched[first]
            z += np.bincount(second, shear * firsts, z.size)

        def backward(slope: np.ndarray) -> Corrected:
            along = self.shifts.dot(slope * excess)
            by_growth = slope * shift * (rise - excess) / growth + 1
            if first.size:
                seconds = slope[second]
                along += self.shears.dot(seconds * firsts)
                slope = slope + np.bincount(first, shear * seconds, z.size)
            result = slope * factor
            result[self.scales] += along + self.rates.dot(by_growth + slope * stretched)
            return growth.sum(), result

        return z, backward

    def only(self, kept: list[bool] | np.ndarray) -> "Funnel":
        by_scale = self.scales, self.rates, self.shifts, self.shears
        scales, rates, shifts, shears = (x[kept] for x in by_scale)
        return Funnel(scales, rates, shifts, shears, self.pairs)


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

    groups = groups_among(density, rest)
    z = q.balanced_draws(rng, groups)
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
    pairs, shears = np.zeros((2, 0), int), np.zeros((scales.size, 0))
    for table in groups:
        blocks, (i, j) = (
            np.array([within_groups(x, z, table) for x in found]),
            np.triu_indices(table.shape[1], 1),
        )
        rates[:, table] = blocks.diagonal(0, 2, 3)
        pairs = np.hstack([pairs, [table[:, i].ravel(), table[:, j].ravel()]])
        shears = np.hstack([shears, 2 * blocks[..., i, j].reshape(scales.size, -1)])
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
    funnel = Funnel(scales, rates, shifts, shears, pairs)
    kept = [_helps(density, q, funnel.only(scales == i), rng) for i in scales]
    return _along_principal_axes(q, funnel.only(kept)) if any(kept) else (q, None)


def _along_principal_axes(q: Gaussian, funnel: Funnel) -> tuple[Gaussian, Funnel]:
    """Once straightened, the scales lose the curvature that the funnel gave them, and correlate."""
    lost = 2 * funnel.rates @ funnel.rates.T + funnel.shears @ funnel.shears.T
    shares, axes = np.linalg.eigh(lost)
    axes /= np.sqrt(np.maximum(1 - shares, _MOST_WIDENING**-2))
    columns, places = q.columns.copy(), np.isin(q.dense, funnel.scales)
    columns[:, places] = columns[:, places] @ axes
    rates, shifts, shears = (axes.T @ x for x in (funnel.rates, funnel.shifts, funnel.shears))
    return replace(q, columns=columns), replace(funnel, rates=rates, shifts=shifts, shears=shears)


def _helps(density: Density, q: Gaussian, funnel: Funnel, rng: np.random.Generator) -> bool:
    """Whether it fits the posterior better far out, on both sides of its one scale."""
    for side in (-3, 3):
        u = rng.standard_normal((50, q.mean.size))
        u[:, funnel.scales] = side
        z = np.array([funnel.forward(x)[0] for x in u])
        bent, straight = (density(q.points(x))[0].mean() for x in (z, u))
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
