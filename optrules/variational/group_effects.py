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
    if not entries.size:
        return []
    by_length, end = defaultdict[int, list[np.ndarray]](list), 0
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
    size, growth = q.mean.size, 0.0
    forward = backward = identity = sparse.eye_array(size, format="csr")
    for table in groups:
        sizes, vectors = np.linalg.eigh(-within_groups(slopes, z, table))
        sizes, scales = np.maximum(abs(sizes), _LEAST_CURVATURE)[:, None], q.diagonal[table]
        growth -= np.log(sizes).sum() / 2
        units = scales[..., None] / scales[:, None]
        forward = forward + _change(vectors * sizes**-0.5 @ vectors.mT * units, table, size)
        backward = backward + _change(vectors * sizes**0.5 @ vectors.mT * units, table, size)
    old = q.mixing or Mixing(identity, identity)
    mixing = Mixing(old.forward @ forward, backward @ old.backward)
    return replace(q, mixing=mixing, log_determinant=q.log_determinant + growth)


def within_groups(slopes: np.ndarray, z: np.ndarray, table: np.ndarray) -> np.ndarray:
    """For each group, the symmetric matrix that best gives its slopes from its z."""
    own, pull = z[:, table].transpose(1, 2, 0), slopes[:, table].transpose(1, 0, 2)
    found = np.linalg.solve(own @ own.mT, own @ pull)
    return (found + found.mT) / 2


def _change(blocks: np.ndarray, table: np.ndarray, size: int) -> sparse.csr_array:
    """What puts these blocks into an identity matrix, at their groups' rows and columns."""
    places = tuple(x.ravel() for x in np.broadcast_arrays(table[..., None], table[:, None]))
    return sparse.csr_array(((blocks - np.eye(table.shape[1])).ravel(), places), (size, size))
