"""Sharpness-aware minimization."""

from optrules.toolkit import Inner, NonNegative, Objective, State, Tensor, norm, scale_to, wrapper


@wrapper(runs_first=2)
def sam(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    radius: NonNegative = 0.05,
    *,
    objective: Objective,
) -> list[Tensor]:
    """Sharpness-aware minimization (Foret et al., 2021).

    The rule gets the gradient at θ + radius·g / ‖g‖, where the norm is over all the parameters.
    Wherever it is in a stack, it runs first, so every other wrapper sees that gradient.
    """
    size = norm(*grads)
    uphill = scale_to(grads, size, radius, size.root > 0)
    return inner(objective.grads_at([p + u for p, u in zip(params, uphill, strict=True)]))
