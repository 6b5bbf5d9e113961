"""AdaMax."""

import pytensor.tensor as pt

from optrules.toolkit import Fraction, NonNegative, State, Tensor, rule, total_weight


@rule(any_shape=True)
def adamax(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 2e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NonNegative = 1e-8,
    epsilon_in_max: bool = True,
) -> Tensor:
    """AdaMax (Kingma and Ba, 2015).

        m and m̂ as in adam
        u ← max(β2·u, |g| + ε)
        Δ = −lr·m̂ / u

    `epsilon_in_max=False` leaves ε out of u and divides by u + ε, as PyMC does.
    """
    state.m = beta1 * state.m + (1 - beta1) * g
    state.u = pt.maximum(beta2 * state.u, abs(g) + epsilon if epsilon_in_max else abs(g))
    divisor = state.u if epsilon_in_max else state.u + epsilon
    return -learning_rate / total_weight(beta1, t) * state.m / divisor
