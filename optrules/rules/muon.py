"""Muon."""

from functools import partial

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Fraction,
    NonNegative,
    PositiveInt,
    State,
    Tensor,
    normalized,
    ordinary,
    require_whole,
    rule,
    total_weight,
)


@rule
def muon(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 0.02,
    beta: Fraction = 0.95,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    nesterov: bool = True,
    ns_steps: PositiveInt = 5,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
) -> Tensor:
    """Muon (Jordan et al., 2024): a matrix's momentum, with all its singular values near 1.

        m ← β·m + (1 − β)·g
        X = β·m / (1 − β^(t+1)) + (1 − β)·g / (1 − β^t), or m̂ without nesterov
        X ← X / (‖X‖ + ε)
        ns_steps times:  A = X·Xᵀ,  X ← 3.4445·X + (−4.775·A + 2.0315·A²)·X
        Δ = −lr·(√max(1, columns / rows)·X + weight_decay·θ)

    That is for a matrix, whose rows are taken to be its inputs, as in `x @ w`. Every other tensor
    takes Δ = −lr·X / (√v̂ + ε), with β1 for β and v̂ as in `adam`. To give embeddings or biases a
    rule or a rate of their own, use `partition`.
    """
    is_matrix = p.ndim == 2 and 0 not in p.type.shape
    decay = beta if is_matrix else beta1
    state.m = decay * state.m + (1 - decay) * g
    if nesterov:
        m = decay / total_weight(decay, t + 1) * state.m + (1 - decay) / total_weight(decay, t) * g
    else:
        m = state.m * (1 / total_weight(decay, t))
    if not is_matrix:
        state.v = beta2 * state.v + (1 - beta2) * g**2
        return -learning_rate * m / (pt.sqrt(state.v * (1 / total_weight(beta2, t))) + epsilon)
    require_whole(p)
    inputs, outputs = p.type.shape
    orthogonal = ordinary(partial(_newton_schulz, ns_steps), normalized(m, epsilon))
    return -learning_rate * (max(1, outputs / inputs) ** 0.5 * orthogonal + weight_decay * p)


def _newton_schulz(steps: int, x: Tensor) -> Tensor:
    if x.type.shape[0] > x.type.shape[1]:  # So that the square matrix is the smaller one.
        return _newton_schulz(steps, x.T).T
    a, b, c = np.array([3.4445, -4.7750, 2.0315], x.dtype)
    for _ in range(steps):
        square = pt.dot(x, x.T)
        x = a * x + pt.dot(b * square + c * pt.dot(square, square), x)
    return x
