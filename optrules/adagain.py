"""A rule that finds each element's step size by itself."""

import pytensor.tensor as pt

from optrules.core.kinds import AtLeastOne, Fraction, NonNegative
from optrules.core.rules import rule
from optrules.core.state import State
from optrules.graph import Tensor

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

    u = clip(g / s, ±limit), where s is the root mean square of the earlier gradients;
    gain ← gain·exp(gain_rate·clip(u·m, ±1));  m ← beta1·m + (1 - beta1)·u;  Δ = -lr·gain·m.

    It has no paper. It is the rule inside `advi`.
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
