"""The guard against gradients that are not finite."""

from typing import Literal

import numpy as np
import pytensor.tensor as pt

from optrules.core.inner import Inner
from optrules.core.kinds import Count, Limit
from optrules.core.roles import Metric
from optrules.core.rules import ignores_zeros, wrapper
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.checks import require
from optrules.graph.norms import norm, peak


@ignores_zeros
@wrapper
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

    A step is bad if an entry is not finite, if its square overflows its dtype, or if the joint
    norm exceeds `max_norm`. Then "skip" leaves the parameters, the rule's state and the step count
    as they were. "zero" zeroes the bad entries, or all of them past `max_norm`. "shrink" steps with
    g = 0.1·θ. More than `patience` bad steps in a row raise `FloatingPointError`.
    """
    faults = pt.stack([_is_bad(peak(g)) for g in grads])
    bad = faults.any()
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
        patient = ~bad | (state.in_a_row < patience)
        if inner._active is not None:
            patient |= ~inner._active
        patient = require(patient, FloatingPointError, message)
        # Every write waits for the check, so that a call that raises moves nothing.
        bad &= patient
        proceed = ~bad if on_bad == "skip" else patient
    state.declare(bad_gradients=Metric(np.zeros(len(grads), "bool"), saved=False))
    state.bad_gradients = pt.switch(bad, faults, state.bad_gradients)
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
