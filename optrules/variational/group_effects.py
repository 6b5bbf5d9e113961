"""Correlations among one group's own effects, as between its intercept and its slope."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy import sparse

from optrules.variational.density import Density
from optrules.variational.gaussian import Gaussian, Mixing

_MOST_EFFECTS, _DRAWS, _LEAST_CURVATURE = 8, 24, 1e-4


def groups_among(density: Density, entries: np.ndarray) -> list[np.ndarray]:
    """Tables with a row of unknowns for each group. A variable's longest axis counts its groups."""
    by_length, end = defaultdict(list), 0
    for shape in density.shapes.values():
        start, end = end, end + math.prod(shape)
        places = np.arange(start, end).reshape(shape)
        if shape and places.size and np.isin(places, entries).all():
            rows = np.moveaxis(places, np.argmax(shape), 0).reshape(max(shape), -1)
            by_length[len(rows)] += [rows] if rows.shape[1] <= _MOST_EFFECTS else []
    tables = [np.hstack(x) for x in by_length.values() if x]
    return [x for x in tables if 1 < x.shape[1] <= _MOST_EFFECTS]


def with_groups_whitened(
    density: Density, q: Gaussian, groups: list[np.ndarray], rng: np.random.Generator
) -> Gaussian:
    """From each group's regression of its gradients on its own draws."""
    z = rng.standard_normal((_DRAWS, q.mean.size)) * (q.diagonal > 0)
    z = np.vstack([z, -z])
    slopes = q.whitened(density(q.points(z))[1])
    if not np.isfinite(slopes).all():
        return q
    old = q.mixing or Mixing(*[sparse.eye_array(q.mean.size)] * 2)
    forward, backward = sparse.eye_array(q.mean.size).tolil(), sparse.eye_array(q.mean.size).tolil()
    growth = 0.0
    for table in groups:
        own, pull = z[:, table].transpose(1, 2, 0), slopes[:, table].transpose(1, 0, 2)
        curvature = -np.linalg.solve(own @ own.mT, own @ pull)
        sizes, vectors = np.linalg.eigh((curvature + curvature.mT) / 2)
        sizes, scales = np.maximum(abs(sizes), _LEAST_CURVATURE)[:, None], q.diagonal[table]
        growth -= np.log(sizes).sum() / 2
        rows, columns = (x.ravel() for x in np.broadcast_arrays(table[..., None], table[:, None]))
        for matrix, power in [(forward, -0.5), (backward, 0.5)]:
            blocks = vectors * sizes**power @ vectors.mT * scales[..., None] / scales[:, None]
            matrix[rows, columns] = blocks.ravel()
    mixing = Mixing((old.forward @ forward).tocsr(), (backward @ old.backward).tocsr())
    return replace(q, mixing=mixing, log_determinant=q.log_determinant + growth)
