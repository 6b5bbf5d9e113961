"""AdaGrad, over all steps or over a window."""

import numpy as np
import pytensor.tensor as pt

from optrules.core.kinds import NonNegative, PositiveInt
from optrules.core.rules import rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.averages import root


@rule
def adagrad(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 0.01,
    epsilon: NonNegative = 1e-6,
    epsilon_in_root: bool = True,
) -> Tensor:
    """AdaGrad (Duchi, Hazan and Singer, 2011).

    S ← S + g²;  Δ = -lr·g / √(S + ε).  Without `epsilon_in_root` it divides by √S + ε.
    """
    state.sum_sq = state.sum_sq + g**2
    return -learning_rate * g / root(state.sum_sq, epsilon, epsilon_in_root)


@rule
def adagrad_window(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-3,
    epsilon: NonNegative = 0.1,
    n_win: PositiveInt = 10,
    include_current: bool = True,
) -> Tensor:
    """AdaGrad over the last `n_win` gradients, which is `pm.fit`'s default.

    Δ = -lr·g / √(S + ε), where S sums their squares. Without `include_current`, S is that of the
    step before, which removes a bias when the gradient's noise is skewed.
    """
    # With the window first, loops run along the tensor. sparse_rows needs the rows there instead.
    axis, shape = 1 if t.ndim else 0, state._blank.shape
    state.declare(squares=np.zeros((*shape[:axis], n_win, *shape[axis:]), p.dtype))
    state["model"].declare(places=np.arange(n_win))
    places = pt.shape_padright(state["model"].places, p.ndim - axis)
    oldest = pt.eq(places, pt.expand_dims(t - n_win * (t // n_win), axis))
    before = state.squares
    state.squares = pt.switch(oldest, pt.expand_dims(g**2, axis), before)
    if include_current:
        total = state.squares.sum(axis, acc_dtype=p.dtype)
    else:
        total = pt.switch(t > 1, before.sum(axis, acc_dtype=p.dtype), g**2)
    return -learning_rate * g / pt.sqrt(total + epsilon)
