"""SMORMS3."""

import pytensor.tensor as pt

from optrules.toolkit import NonNegative, State, Tensor, rule


@rule(any_shape=True)
def smorms3(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-3,
    epsilon: NonNegative = 1e-16,
) -> Tensor:
    """SMORMS3 (Funk, 2015): RMSProp whose memory M grows while the gradient is noisy.

    Its step is:

        r = 1 / (M + 1), with M from 1
        m ← (1 − r)·m + r·g          q ← (1 − r)·q + r·g²
        x = m² / (q + ε)
        Δ = −g·min(lr, x) / (√q + ε)
        M ← 1 + M·(1 − x)
    """
    state.declare(memory=1)
    r = 1 / (state.memory + 1)
    state.m = (1 - r) * state.m + r * g
    state.q = (1 - r) * state.q + r * g**2
    signal = state.m**2 / (state.q + epsilon)
    state.memory = 1 + state.memory * (1 - signal)
    return -g * pt.minimum(learning_rate, signal) / (pt.sqrt(state.q) + epsilon)
