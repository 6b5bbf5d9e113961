"""LARS."""

import pytensor.tensor as pt

from optrules.toolkit import (
    Fraction,
    NonNegative,
    State,
    Tensor,
    descent,
    norm,
    rule,
    scale_to,
)


@rule
def lars(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1,
    momentum: Fraction = 0.9,
    nesterov: bool = False,
    weight_decay: NonNegative = 0,
    trust_coefficient: NonNegative = 1e-3,
    epsilon: NonNegative = 0,
    as_torch: bool | None = None,
) -> Tensor:
    """LARS (You, Gitman and Ginsburg, 2017): SGD with a rate for each layer, set by its norm.

        u = g + weight_decay·θ
        r = trust_coefficient·‖θ‖ / (‖u‖ + ε), or 1 if either norm is 0
        Δ = −lr·r·u, with momentum and as_torch as in sgd

    To leave biases and normalization layers to `sgd`, as is usual, use `partition`.
    """
    u = g + weight_decay * p
    weights, length = norm(p), norm(u)
    usable = (weights.root > 0) & (length.root > 0)
    share = length.root / pt.switch(usable, length.root + epsilon / length.unit, 1)
    (u,) = scale_to([u], length, trust_coefficient * weights.value * share, usable)
    return descent(u, learning_rate, state, momentum, nesterov, as_torch)
