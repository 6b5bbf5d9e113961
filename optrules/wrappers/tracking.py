"""Figures for logging that a step would not otherwise work out."""

import numpy as np

from optrules.toolkit import Inner, Metric, Selector, State, Tensor, norm, wrapper


@wrapper(alike=True)
def track_norms(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Have `metrics` show each tensor's `grad_norms` and `step_norms`, by name.

    They are from the last step that was taken, and leave out entries that are not finite. Training
    is not changed, but it costs one more pass over memory.
    """
    steps = inner(grads, follow=True)
    for p, g, step in zip(params, grads, steps, strict=True):
        start = Metric(np.array(0.0), saved=False)
        state[p].declare(grad_norms=start, step_norms=start)
        state[p].grad_norms, state[p].step_norms = norm(g).value, norm(step).value
    return steps
