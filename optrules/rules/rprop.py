"""Rprop."""

import pytensor.tensor as pt

from optrules.toolkit import AtLeastOne, Fraction, Limit, NonNegative, State, Tensor, rule


@rule(any_shape=True)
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
    as_torch: bool | None = None,
) -> Tensor:
    """Rprop (Riedmiller and Braun, 1993), as iRprop⁻ (Igel and Hüsken, 2000). For full batches.

    Each element's step size starts at lr. It is multiplied by `eta_plus` when g keeps its sign and
    by `eta_minus` when that flips, within the two limits. Δ = −size·sign(g), except at a flip,
    where Δ = 0 and g is remembered as 0. A schedule scales all sizes. With `as_torch`, which is the
    default in `optrules.torch`, only the first step reads the rate.

    This is torch's `Rprop`. optax 0.2.9 works out the same steps, but applies each one call late.
    """
    agreement = pt.sign(g) * state.sign
    state.sign = pt.switch(agreement < 0, 0, pt.sign(g))
    change = pt.switch(agreement > 0, eta_plus, pt.switch(agreement < 0, eta_minus, 1.0))
    if as_torch:
        size = pt.switch(t > 1, state.step_size, learning_rate)
        state.step_size = pt.clip(size * change, min_step_size, max_step_size)
        return -state.step_size * state.sign
    # Sizes are held as multiples of the rate, so that a schedule still has its effect.
    state.declare(gain=1)
    rate = pt.switch(pt.gt(learning_rate, 0), learning_rate, 1)
    gain = pt.clip(state.gain * change, min_step_size / rate, max_step_size / rate)
    state.gain = pt.switch(pt.neq(agreement, 0), gain, state.gain)
    return -learning_rate * state.gain * state.sign
