"""AdaGrad, over all steps or over a window."""

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import NonNegative, PositiveInt, State, Tensor, root, rule


@rule(any_shape=True)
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

    Its step is:

        S ← S + g²
        Δ = −lr·g / √(S + ε), or −lr·g / (√S + ε) without epsilon_in_root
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

        Δ = −lr·g / √(S + ε), where S sums g² over the last n_win steps

    A gradient that is in its own S is damped when it is large, which biases the optimum if the
    noise is skewed. `include_current=False` uses the n_win steps before this one, except at t = 1.
    """
    # With the window first, loops run along the tensor. sparse_rows needs the rows there instead.
    axis, shape = 1 if t.ndim else 0, state.shape_of_parameter
    state.declare(squares=np.zeros((*shape[:axis], n_win, *shape[axis:]), p.dtype))
    state["model"].declare(places=np.arange(n_win))
    places = pt.shape_padright(state["model"].places, p.ndim - axis)
    kept = pt.neq(places, pt.expand_dims(t - n_win * (t // n_win), axis))
    before = state.squares
    state.squares = pt.switch(kept, before, pt.expand_dims(g**2, axis))
    if include_current:
        total = state.squares.sum(axis, acc_dtype=p.dtype)
    else:
        total = pt.switch(t > 1, before.sum(axis, acc_dtype=p.dtype), g**2)
    return -learning_rate * g / pt.sqrt(total + epsilon)
