"""Muon."""

from functools import partial

import numpy as np
import pytensor.tensor as pt

from optrules.core.kinds import Fraction, NonNegative, PositiveInt
from optrules.core.rules import rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.averages import total_weight
from optrules.graph.norms import normalized
from optrules.graph.ordinary import ordinary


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

    For a matrix of shape (inputs, outputs), O is the momentum at `beta`, after `ns_steps`
    Newton-Schulz iterations;  Δ = -lr·(√max(1, outputs/inputs)·O + weight_decay·θ).
    Every other tensor takes Adam's step, with `beta1` and `beta2` and no decay.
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
    state._needs_whole()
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
