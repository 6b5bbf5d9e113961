"""AdEMAMix."""

from optrules.toolkit import Fraction, NonNegative, State, Tensor, root, rule, total_weight


@rule(any_shape=True)
def ademamix(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    beta3: Fraction = 0.9999,
    alpha: NonNegative = 5,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
) -> Tensor:
    """AdEMAMix (Pagliardini, Ablin and Grangier, 2024): AdamW with a second, much slower momentum.

        m̂ and v̂ as in adam
        s ← β3·s + (1 − β3)·g, with no bias correction
        Δ = −lr·((m̂ + alpha·s) / (√v̂ + ε) + weight_decay·θ)

    The paper warms `alpha` and `beta3` up over the run. Both take schedules.
    """
    state.m = beta1 * state.m + (1 - beta1) * g
    state.v = beta2 * state.v + (1 - beta2) * g * g
    state.slow = beta3 * state.slow + (1 - beta3) * g
    mixed = state.m * (1 / total_weight(beta1, t)) + alpha * state.slow
    spread = root(state.v, epsilon, weight=total_weight(beta2, t))
    return -learning_rate * (mixed / spread + weight_decay * p)
