"""Adam, AMSGrad and AdamW."""

from typing import Literal

import pytensor.tensor as pt

from optrules.core.kinds import Fraction, NonNegative
from optrules.core.rules import formula, rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.averages import root, total_weight


@rule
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

    m ← beta1·m + (1 - beta1)·g;  v ← beta2·v + (1 - beta2)·g²;  Δ = -lr·m̂ / (√v̂ + ε),
    where m̂ = m / (1 - beta1^t) and v̂ = v / (1 - beta2^t).

    `amsgrad` puts the running maximum of v in place of v (Reddi et al., 2018).
    `epsilon_in_root` divides by √(v̂ + ε). `bias_correction="rate"` corrects the learning rate
    instead of the moments, so that ε meets √v, and `None` corrects nothing.
    """
    m = state.m = beta1 * state.m + (1 - beta1) * g
    v = state.v = beta2 * state.v + (1 - beta2) * g**2
    if amsgrad:
        v = state.v_max = pt.maximum(state.v_max, v)
    rate = learning_rate / total_weight(beta1, t) if bias_correction else learning_rate
    if bias_correction == "moments":
        v = v * (1 / total_weight(beta2, t))
    elif bias_correction == "rate":
        rate = rate * pt.sqrt(total_weight(beta2, t))
    return -rate * m / root(v, epsilon, epsilon_in_root)


@rule
def adamw(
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
    weight_decay: NonNegative = 0.01,
) -> Tensor:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Δ is the step of `adam`, minus lr·weight_decay·θ.
    """
    step = formula(adam)(
        *(p, g, state, t),
        learning_rate=learning_rate,
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        amsgrad=amsgrad,
        epsilon_in_root=epsilon_in_root,
        bias_correction=bias_correction,
    )
    return step - learning_rate * weight_decay * p
