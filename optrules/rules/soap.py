"""SOAP."""

from types import ModuleType
from typing import TypeVar

import numpy as np
import pytensor.tensor as pt

from optrules.adam import adamw
from optrules.toolkit import (
    Fraction,
    NonNegative,
    PositiveCount,
    PositiveInt,
    State,
    Tensor,
    only_when,
    product,
    require_whole,
    rule,
    total_weight,
)

# What `only_when` passes: an array of the library `xp`, or a tensor.
Array = TypeVar("Array", np.ndarray, Tensor)


@rule
def soap(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 3e-3,
    beta1: Fraction = 0.95,
    beta2: Fraction = 0.95,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    every: PositiveCount = 10,
    max_size: PositiveInt = 2048,
) -> Tensor:
    """SOAP (Vyas et al., 2024): AdamW in the eigenvectors of the averages of G·Gᵀ and Gᵀ·G.

    P and Q are those eigenvectors.

        m ← β1·m + (1 − β1)·G        v ← β2·v + (1 − β2)·(Pᵀ·G·Q)²
        Δ = −lr·(P·[Pᵀ·m̂·Q / (√v̂ + ε)]·Qᵀ + weight_decay·θ)
        L ← β2·L + (1 − β2)·G·Gᵀ     R ← β2·R + (1 − β2)·Gᵀ·G

    The first step is AdamW's. After it, P and Q become the eigenvectors of L and R, and m and v
    start again. After each `every` steps, P becomes the orthogonal factor of L·P, and Q that of
    R·Q, and v is carried over to the new vectors: v ← (P_newᵀ·P)²·v·(Qᵀ·Q_new)², with squares by
    element. The bracket is clipped to ±max(1, (1 − β1)/√(1 − β2)), so that rounding cannot make a
    step far above the rate. An axis longer than `max_size` is not turned, and a tensor that is not
    a matrix gets `adamw`.

    An a×b matrix has 2·(a² + b²) entries of state beyond Adam's. The first gradient does not fix
    all the eigenvectors unless it has full rank, so rounding can set runs on different back ends
    apart.
    """
    require_whole(p)
    sizes = dict(zip(("left", "right"), p.type.shape, strict=True)) if p.ndim == 2 else {}
    sides = [side for side, n in sizes.items() if 1 < n <= max_size and 0 not in p.type.shape]
    if not sides:
        options = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "weight_decay": weight_decay}
        return adamw.formula(p, g, state, t, learning_rate=learning_rate, **options)

    for side in sides:
        eye = np.eye(sizes[side], dtype=p.dtype)
        state.declare(**{side: 0 * eye, f"{side}_basis": eye})
    bases = {side: getattr(state, f"{side}_basis") for side in sides}

    def turned(x: Tensor, back: bool = False) -> Tensor:
        left = [bases[s] if back else bases[s].T for s in sides if s == "left"]
        right = [bases[s].T if back else bases[s] for s in sides if s == "right"]
        return product(*left, x, *right)

    # The first gradient is in no eigenbasis, so the moments start again with the second.
    count = pt.maximum(t - 1, 1)
    state.m = pt.switch(t > 2, beta1, 0) * state.m + (1 - beta1) * g
    state.v = pt.switch(t > 2, beta2, 0) * state.v + (1 - beta2) * turned(g) ** 2
    m = turned(state.m) * (1 / total_weight(beta1, count))
    direction = m / (pt.sqrt(state.v * (1 / total_weight(beta2, count))) + epsilon)
    # Adam's own bound. m and v are rounded in different bases, so it no longer holds by itself.
    bound = pt.maximum(1, (1 - beta1) / pt.sqrt(1 - beta2))
    step = turned(pt.clip(direction, -bound, bound), back=True)

    due = (t > 1) & pt.eq(t, every * (t // every))
    for side, old in bases.items():
        outer = product(g, g.T) if side == "left" else product(g.T, g)
        setattr(state, side, beta2 * getattr(state, side) + (1 - beta2) * outer)
        gram = getattr(state, side)
        new = only_when(due, _refined, only_when(t <= 1, _eigenvectors, old, gram), gram)
        setattr(state, f"{side}_basis", new)
        carried = _carried_rows if side == "left" else _carried_columns
        state.v = only_when(due, carried, state.v, old, new)
    return -learning_rate * (step + weight_decay * p)


def _eigenvectors(xp: ModuleType, basis: Array, gram: Array) -> Array:
    return xp.flip(xp.linalg.eigh(_usable(xp, gram))[1], (1,))


def _refined(xp: ModuleType, basis: Array, gram: Array) -> Array:
    return xp.linalg.qr(_usable(xp, gram) @ xp.asarray(basis, dtype=float))[0]


def _usable(xp: ModuleType, gram: Array) -> Array:
    """LAPACK would raise for NaN, on a step that a guard may skip."""
    return xp.where(xp.isfinite(gram).all(), xp.asarray(gram, dtype=float), 0)


def _carried_rows(xp: ModuleType, v: Array, old: Array, new: Array) -> Array:
    """The second moments along the new vectors, if those along the old are uncorrelated."""
    return (new.T @ old) ** 2 @ v


def _carried_columns(xp: ModuleType, v: Array, old: Array, new: Array) -> Array:
    return _carried_rows(xp, v.T, old, new).T
