"""Adam, AMSGrad and AdamW."""

from typing import Literal

import pytensor.tensor as pt

from optrules.toolkit import Fraction, NonNegative, State, Tensor, root, rule, total_weight


@rule(any_shape=True)
def adam(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NonNegative = 1e-8,
    amsgrad: bool = False,
    epsilon_in_root: bool = False,
    bias_correction: Literal["moments", "rate", None] = "moments",
) -> Tensor:
    """Adam (Kingma and Ba, 2015).

        m ← β1·m + (1 − β1)·g        m̂ = m / (1 − β1^t)
        v ← β2·v + (1 − β2)·g²       v̂ = v / (1 − β2^t)
        Δ = −lr·m̂ / (√v̂ + ε)

    - `amsgrad=True`: The running maximum of v replaces v, before the correction, as in torch (Reddi
      et al., 2018).
    - `epsilon_in_root=True`: √(v̂ + ε) replaces √v̂ + ε.
    - `bias_correction="rate"`: Δ = −lr·√(1 − β2^t)/(1 − β1^t)·m / (√v + ε), as in PyMC.
    - `bias_correction=None`: m and v are used as they are.
    """
    m = state.m = beta1 * state.m + (1 - beta1) * g
    v = state.v = beta2 * state.v + (1 - beta2) * g * g
    if amsgrad:
        v = state.v_max = pt.maximum(state.v_max, v)
    rate = learning_rate / total_weight(beta1, t) if bias_correction else learning_rate
    if bias_correction == "rate":
        rate = rate * pt.sqrt(total_weight(beta2, t))
    weight = total_weight(beta2, t) if bias_correction == "moments" else None
    return -rate * m / root(v, epsilon, epsilon_in_root, weight)


@rule(extends=adam, any_shape=True)
def adamw(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative,
    weight_decay: NonNegative = 0.01,
    **options: object,
) -> Tensor:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        Δ = adam's step − lr·weight_decay·θ

    To spare biases, use `weight_decay(adam, 0.01, exclude=...)`.
    """
    step = adam.formula(p, g, state, t, learning_rate=learning_rate, **options)
    return step - learning_rate * weight_decay * p
