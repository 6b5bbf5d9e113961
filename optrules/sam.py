"""Sharpness-aware minimization."""

from optrules.core.inner import Inner
from optrules.core.kinds import NonNegative
from optrules.core.objective import Objective
from optrules.core.rules import traits, wrapper
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.norms import norm, scale_to


@traits(runs_first=2)
@wrapper
def sam(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    radius: NonNegative = 0.05,
    *,
    _objective: Objective,
) -> list[Tensor]:
    """Sharpness-aware minimization (Foret et al., 2021).

    The rule gets the gradient at θ + radius·g / ‖g‖, where the norm is over all the parameters.
    Wherever it is in a stack, it runs first, so every other wrapper sees that gradient.
    """
    size = norm(*grads)
    uphill = scale_to(grads, size, radius, size.root > 0)
    return inner(_objective.grads_at([p + u for p, u in zip(params, uphill, strict=True)]))
