"""Muon."""

import math
from types import ModuleType
from typing import Any, Literal

from optrules.toolkit import (
    Fraction,
    NonNegative,
    PositiveInt,
    Rate,
    State,
    Tensor,
    normalized,
    require_whole,
    root,
    rule,
    total_weight,
    with_arrays,
)

_A, _B, _C = 3.4445, -4.7750, 2.0315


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
    adam_learning_rate: Rate = None,
    flatten: bool = False,
    input_axis: Literal[0, 1] | None = None,
    match_adam: bool = False,
    as_torch: bool | None = None,
) -> Tensor:
    """Muon (Jordan et al., 2024): a matrix's momentum, with all its singular values near 1.

        m ← β·m + (1 − β)·g
        X = β·m / (1 − β^(t+1)) + (1 − β)·g / (1 − β^t), or m̂ without nesterov
        X ← X / (‖X‖ + ε)
        ns_steps times:  A = X·Xᵀ,  X ← 3.4445·X + (−4.775·A + 2.0315·A²)·X
        Δ = −lr·(√max(1, outputs / inputs)·X + weight_decay·θ)

    That is for a matrix. A tensor with three axes is a stack of matrices, such as experts. One with
    more is a convolution kernel: a matrix with all but its outputs on one side. A vector or a
    scalar takes Δ = −lr·X / (√v̂ + ε), with β1 for β and v̂ as in `adam`. To give embeddings another
    rule, as is usual, use `partition`.

    - `adam_learning_rate`: The rate for vectors and scalars, if it is not `learning_rate`.
    - `flatten`: Whether a tensor with three axes is a kernel too, as in a 1-D convolution.
    - `input_axis`: 0 if the outputs are on the last axis, as in `x @ w`. 1 if they are on the
      first, as in torch's layers and PyTensor's convolutions. The default is 1 with `as_torch`, and
      for a kernel unless `flatten` is given. Otherwise it is 0.
    - `match_adam`: Whether to scale by 0.2·√max(inputs, outputs) instead, so that a step is as
      large as AdamW's at the same rate (Liu et al., 2025).
    - `as_torch`: The default in `optrules.torch`. A matrix's X has no bias corrections, as in
      `torch.optim.Muon`, and the decay reaches every tensor.
    """
    shape = p.type.shape
    is_matrix = p.ndim >= 2 and 0 not in shape
    decay = beta if is_matrix else beta1
    m = state.m = decay * state.m + (1 - decay) * g
    if as_torch and is_matrix:
        m = decay * m + (1 - decay) * g if nesterov else m
    elif nesterov:
        m = decay / total_weight(decay, t + 1) * m + (1 - decay) / total_weight(decay, t) * g
    else:
        m = m * (1 / total_weight(decay, t))
    if not is_matrix:
        state.v = beta2 * state.v + (1 - beta2) * g * g
        rate = learning_rate if adam_learning_rate is None else adam_learning_rate
        x = m / root(state.v, epsilon, weight=total_weight(beta2, t))
        return -rate * (x + weight_decay * p if as_torch else x)

    require_whole(p)
    is_stack = p.ndim == 3 and not flatten
    if input_axis is None:
        input_axis = 1 if as_torch or (p.ndim > 3 and not flatten) else 0
    each = shape[1:] if is_stack else shape
    outputs = each[0 if input_axis else -1]
    inputs = math.prod(each) // outputs
    matrix = (outputs, inputs) if input_axis else (inputs, outputs)
    x = normalized(m, epsilon, axes=(1, 2) if is_stack else None)
    x = with_arrays(_orthogonalized, x, matrix=shape if is_stack else matrix, steps=ns_steps)
    scale = 0.2 * max(matrix) ** 0.5 if match_adam else max(1, outputs / inputs) ** 0.5
    return -learning_rate * (scale * x + weight_decay * p)


def _orthogonalized(xp: ModuleType, tensor: Any, matrix: tuple[int, ...], steps: int) -> Any:
    """Newton-Schulz iterations. Squares are written as A·Aᵀ, which takes BLAS half the work."""
    x, (rows, columns) = xp.reshape(tensor, matrix), matrix[-2:]
    is_tall = rows > columns
    # A long matrix iterates on its small Gram matrix. Rounding there grows 12 times a turn.
    turns = 3 if max(rows, columns) >= 2 * min(rows, columns) else 1
    for done in range(0, steps, turns):
        gram, total, scale = x.mT @ x if is_tall else x @ x.mT, None, 1.0
        for left in reversed(range(min(turns, steps - done))):
            # Each turn multiplies X by A·I + rest, and all of those so far make scale·I + total.
            rest = _C * (gram @ gram.mT) + _B * gram
            total = rest if total is None else _A * total + scale * rest + rest @ total
            scale *= _A
            if left:
                gram = _A**2 * gram + gram @ (2 * _A * rest + rest @ rest.mT)
        x = scale * x + (x @ total if is_tall else total @ x)
    return xp.reshape(x, tensor.shape)
