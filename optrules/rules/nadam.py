"""NAdam."""

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import Fraction, NonNegative, State, Tensor, root, rule, total_weight


@rule(any_shape=True)
def nadam(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 2e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NonNegative = 1e-8,
    momentum_decay: NonNegative = 0.004,
) -> Tensor:
    """Adam with Nesterov momentum that warms up (Dozat, 2016).

    Its step is:

        m and v̂ as in adam
        μ(t) = β1·(1 − 0.5·0.96^(t·momentum_decay))
        Π ← Π·μ(t), from 1
        Δ = −lr·[(1 − μ(t))·g / (1 − Π) + μ(t+1)·m / (1 − Π·μ(t+1))] / (√v̂ + ε)
    """
    log_decay = momentum_decay * np.log(0.96)  # PyTorch mode has no general power.
    mu, next_mu = (beta1 * (1 - 0.5 * pt.exp(step * log_decay)) for step in (t, t + 1))
    state[t].declare(product=1)
    product = state[t].product = state[t].product * mu
    state.m = beta1 * state.m + (1 - beta1) * g
    state.v = beta2 * state.v + (1 - beta2) * g * g
    ahead = (1 - mu) / (1 - product) * g + next_mu / (1 - product * next_mu) * state.m
    return -learning_rate * ahead / root(state.v, epsilon, weight=total_weight(beta2, t))
