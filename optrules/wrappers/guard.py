"""The guard against gradients that are not finite."""

from typing import Literal

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Count,
    Inner,
    Limit,
    Metric,
    State,
    Tensor,
    norm,
    peak,
    require,
    wrapper,
)


@wrapper(alike=True, any_shape=True, ignores_zeros=True, guards="in_a_row")
def nan_guard(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    on_bad: Literal["skip", "zero", "shrink"] = "skip",
    max_norm: Limit = None,
    patience: Count = None,
) -> list[Tensor]:
    """Keep bad gradients from the rule.

    A step is bad if a gradient entry is not finite, if its square overflows its dtype (from about
    1.8e19 in float32), or if the joint norm is above `max_norm`.

    - `"skip"`: The parameters, the inner rule's state and the step count keep every bit. Schedules
      wait.
    - `"zero"`: The rule steps with the bad entries zeroed, or with all zeroed if the norm is above
      `max_norm`.
    - `"shrink"`: The rule steps with g = 0.1·θ.

    More than `patience` bad steps in a row raise `FloatingPointError`, and that call moves neither
    parameters nor state. `metrics` counts the bad steps, and names the parameters at fault.

    `pm.fit` stops at a NaN loss even if the step was skipped. `optrules.fit` does not.
    """
    faults = [_is_bad(peak(g)) for g in grads]
    bad = pt.stack(faults).any()
    if max_norm is not None:
        too_large = norm(*grads).exceeds(max_norm)
        bad |= too_large

    state.declare(skipped=Metric(np.array(0, "int64")))
    state.declare(in_a_row=Metric(np.array(0, "int64"), name="skipped_in_a_row"))
    proceed = ~bad if on_bad == "skip" else None
    if patience is not None:
        limit = f"patience={patience}" if isinstance(patience, int) else "its patience"
        message = (
            f"nan_guard met more bad steps in a row than {limit}. "
            "Look for NaN in the data, or lower the learning rate."
        )
        patient = ~bad | (state.in_a_row < patience) | ~inner.active
        patient = require(patient, FloatingPointError, message)
        # Every write waits for the check, so that a call that raises moves nothing.
        bad &= patient
        proceed = ~bad if on_bad == "skip" else patient
    for p, fault in zip(params, faults, strict=True):
        state[p].declare(bad_gradients=Metric(np.array(False), saved=False))
        state[p].bad_gradients = pt.switch(bad, fault, state[p].bad_gradients)
    state.skipped = state.skipped + bad
    state.in_a_row = pt.switch(bad, state.in_a_row + 1, 0)

    if on_bad == "shrink":
        grads = [pt.switch(bad, 0.1 * p, g) for p, g in zip(params, grads, strict=True)]
    elif on_bad == "zero":
        if max_norm is not None:
            too_large |= pt.stack([pt.isinf(g).any() for g in grads]).any()
            grads = [pt.switch(too_large, 0, g) for g in grads]
        grads = [pt.switch(_is_bad(g), 0, g) for g in grads]
    return inner(grads, when=proceed)


def _is_bad(x: Tensor) -> Tensor:
    first_to_overflow = 2.0 ** (np.finfo(x.dtype).maxexp // 2)
    return pt.isnan(x) | (abs(x) >= np.array(first_to_overflow, x.dtype))
