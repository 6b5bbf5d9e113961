"""Rprop."""

import pytensor.tensor as pt

from optrules.core.kinds import AtLeastOne, Fraction, Limit, NonNegative
from optrules.core.rules import rule
from optrules.core.state import State
from optrules.graph import Tensor


@rule
def rprop(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 0.01,
    eta_minus: Fraction = 0.5,
    eta_plus: AtLeastOne = 1.2,
    min_step_size: NonNegative = 1e-6,
    max_step_size: Limit = 50,
) -> Tensor:
    """Rprop (Riedmiller and Braun, 1993), as iRprop⁻ (Igel and Hüsken, 2000). For full batches.

    Each element's step size starts at lr. It is multiplied by `eta_plus` while the gradient keeps
    its sign, and by `eta_minus` when that flips. Δ = -size·sign(g), but 0 at a flip.
    """
    # Sizes are held as multiples of the rate, so that a schedule still has its effect.
    state.declare(gain=1)
    agreement = pt.sign(g) * state.sign
    rate = pt.switch(pt.gt(learning_rate, 0), learning_rate, 1)
    gain = state.gain * pt.switch(agreement > 0, eta_plus, eta_minus)
    gain = pt.clip(gain, min_step_size / rate, max_step_size / rate)
    state.gain = pt.switch(pt.eq(agreement, 0), state.gain, gain)
    state.sign = pt.switch(agreement < 0, 0, pt.sign(g))
    return -learning_rate * state.gain * state.sign
