"""A rule that finds each element's step size by itself."""

import pytensor.tensor as pt

from optrules.toolkit import AtLeastOne, Fraction, NonNegative, State, Tensor, rule

_MAX_GAIN = 1e15


@rule
def adagain(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 0.01,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.99,
    gain_rate: NonNegative = 0.02,
    limit: AtLeastOne = 10,
) -> Tensor:
    """Normalized momentum, with a gain for each element that grows while its gradients agree.

    This is the rule inside `advi`. The gain starts at 1, and shrinks while the gradients alternate,
    so the rate is only a starting point. It has no paper.

        u = g / s, clipped to ±limit, with s = |g| while s is 0
        s ← s·√(1 − w + w·u²), with w = max(1 − β2, 1/t);  but s ← s/2 if 0 < |u| < 1e-6
        gain ← gain·exp(gain_rate·clip(u·m, ±1)), kept within [1e-15, 1e15]
        m ← β1·m + (1 − β1)·u
        Δ = −lr·gain·m
    """
    state.declare(gain=1)
    # A gradient that helped to set its own scale would bias the optimum when its noise is skewed.
    scale = pt.switch(state.scale > 0, state.scale, abs(g))
    u = pt.clip(g / pt.switch(scale > 0, scale, 1), -limit, limit)
    weight = pt.maximum(1 - beta2, 1 / t)
    # An exponential link can start the scale a hundred orders of magnitude too high.
    outdated = pt.neq(u, 0) & (abs(u) < 1e-6)
    state.scale = scale * pt.switch(outdated, 0.5, pt.sqrt(1 - weight + weight * u**2))
    gain = state.gain * pt.exp(gain_rate * pt.clip(u * state.m, -1, 1))
    state.gain = pt.clip(gain, 1 / _MAX_GAIN, _MAX_GAIN)
    state.m = beta1 * state.m + (1 - beta1) * u
    return -learning_rate * state.gain * state.m
