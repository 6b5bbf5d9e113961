"""AdaBelief."""

from optrules.toolkit import Fraction, NonNegative, State, Tensor, root, rule, total_weight


@rule(any_shape=True)
def adabelief(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NonNegative = 1e-16,
    epsilon_root: NonNegative = 1e-16,
) -> Tensor:
    """AdaBelief (Zhuang et al., 2020): Adam on the gradient's spread about its average.

    Its step is:

        s ← β2·s + (1 − β2)·(g − m)² + epsilon_root, with the new m
        Δ = −lr·m̂ / (√ŝ + ε)
    """
    state.m = beta1 * state.m + (1 - beta1) * g
    surprise = g - state.m
    state.s = beta2 * state.s + (1 - beta2) * surprise * surprise + epsilon_root
    spread = root(state.s, epsilon, weight=total_weight(beta2, t))
    return -learning_rate / total_weight(beta1, t) * state.m / spread
