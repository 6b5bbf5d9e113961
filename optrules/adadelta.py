"""AdaDelta."""

import pytensor.tensor as pt

from optrules.toolkit import Fraction, NonNegative, State, Tensor, rule


@rule(any_shape=True)
def adadelta(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1,
    rho: Fraction = 0.95,
    epsilon: NonNegative = 1e-6,
) -> Tensor:
    """AdaDelta (Zeiler, 2012).

    Its step is:

        G ← ρ·G + (1 − ρ)·g²
        x = −g·√(U + ε) / √(G + ε)
        U ← ρ·U + (1 − ρ)·x²
        Δ = lr·x
    """
    state.grad_sq = rho * state.grad_sq + (1 - rho) * g * g
    x = -g * pt.sqrt(state.step_sq + epsilon) / pt.sqrt(state.grad_sq + epsilon)
    state.step_sq = rho * state.step_sq + (1 - rho) * x**2
    return learning_rate * x
