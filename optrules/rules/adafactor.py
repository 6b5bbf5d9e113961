"""Adafactor."""

import math

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Fraction,
    NonNegative,
    Positive,
    PositiveInt,
    State,
    Tensor,
    norm,
    require_whole,
    rule,
    shrink_to,
)


@rule
def adafactor(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 0.01,
    decay_rate: Positive = 0.8,
    epsilon: NonNegative = 1e-30,
    clipping_threshold: Positive | None = 1,
    multiply_by_parameter_scale: bool = True,
    momentum: Fraction = 0,
    weight_decay: NonNegative = 0,
    factored: bool = True,
    min_dim_size_to_factor: PositiveInt = 128,
    as_torch: bool | None = None,
) -> Tensor:
    """Adafactor (Shazeer and Stern, 2018): RMSProp whose state for a matrix is a row and a column.

        v ← (1 − w)·v + w·(g² + ε), with w = t^−decay_rate
        u = g / √v, scaled down to a root mean square of at most clipping_threshold
        x = −lr·max(RMS(θ), 0.001)·u, or −lr·u without multiply_by_parameter_scale
        m ← momentum·m + (1 − momentum)·x
        Δ = m − weight_decay·θ

    With `factored`, a tensor whose two longest axes both reach `min_dim_size_to_factor` keeps only
    v's means over each of them. v is then their product over its overall mean. `as_torch`, which is
    the default in `optrules.torch`, multiplies the decay by lr.
    """
    require_whole(p)
    shape, weight = p.type.shape, pt.exp(-decay_rate * pt.log(t))
    squares, longest = g**2 + epsilon, np.argsort(shape, kind="stable")[-2:].tolist()
    if factored and p.ndim > 1 and shape[longest[0]] >= min_dim_size_to_factor:
        columns, rows = (squares.mean(axis=axis, keepdims=True) for axis in longest)
        state.declare(rows=np.zeros(rows.type.shape, p.dtype))
        state.declare(columns=np.zeros(columns.type.shape, p.dtype))
        state.rows = (1 - weight) * state.rows + weight * rows
        state.columns = (1 - weight) * state.columns + weight * columns
        overall = state.rows.mean(axis=longest[0], keepdims=True)
        u = g * (pt.sqrt(overall) / pt.sqrt(state.rows)) * (1 / pt.sqrt(state.columns))
    else:
        state.v = (1 - weight) * state.v + weight * squares
        u = g / pt.sqrt(state.v)
    root_size = math.sqrt(max(math.prod(shape), 1))
    if clipping_threshold is not None:
        (u,) = shrink_to([u], norm(u), clipping_threshold * root_size)
    decay = learning_rate * weight_decay if as_torch else weight_decay
    if multiply_by_parameter_scale:
        learning_rate = learning_rate * pt.maximum(norm(p).value / root_size, 1e-3)
    step = -learning_rate * u
    if momentum != 0:
        step = state.m = momentum * state.m + (1 - momentum) * step
    return step - decay * p
