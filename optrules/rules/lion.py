"""Lion."""

import pytensor.tensor as pt

from optrules.toolkit import Fraction, NonNegative, State, Tensor, rule


@rule(any_shape=True)
def lion(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-4,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.99,
    weight_decay: NonNegative = 1e-3,
) -> Tensor:
    """Lion (Chen et al., 2023).

    Its step is:

        Δ = −lr·(sign(β1·m + (1 − β1)·g) + weight_decay·θ)
        m ← β2·m + (1 − β2)·g
    """
    direction = pt.sign(beta1 * state.m + (1 - beta1) * g)
    state.m = beta2 * state.m + (1 - beta2) * g
    return -learning_rate * (direction + weight_decay * p)
