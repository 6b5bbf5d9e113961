"""Steps within a trust region that the user defines, such as a KL divergence."""

from collections.abc import Callable
from typing import Annotated

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedInputError

from optrules.toolkit import (
    Kind,
    NonNegative,
    Objective,
    Positive,
    PositiveInt,
    State,
    Tensor,
    count_failure,
    is_finite,
    repeated,
    rule,
)


class _Scalar(Kind):
    def clean(self, value: object, where: str) -> Tensor:
        if not isinstance(value, pt.TensorVariable) or value.ndim or "float" not in value.dtype:
            raise TypeError(f"{where} must be a symbolic float scalar, not {value!r}.")
        return value


@rule(joint=True, searches=True)
def natural_gradient(
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1,
    constraint: Annotated[Tensor | None, _Scalar()] = None,
    limit: Positive = 0.01,
    damping: NonNegative = 0,
    cg_steps: PositiveInt = 100,
    max_trials: PositiveInt = 20,
    objective: Objective,
) -> list[Tensor]:
    """The natural gradient step of TRPO (Schulman et al., 2015). One call is one iteration.

    `constraint` is a symbolic measure of how far the parameters are from those before the step,
    such as a KL divergence. H is its Hessian plus `damping`. Up to `cg_steps` conjugate gradient
    steps on Hessian-vector products solve H·s = g, and then:

        Δ = −lr·√(2·limit / sᵀ·H·s)·s

    Δ is halved until the loss falls and constraint ≤ limit. After `max_trials`, or if H has no
    curvature along g, there is no step. A step that breaks the limit only by rounding is shortened
    just enough.

    Give the old distribution as an input, or write it with `disconnected_grad`. `metrics` counts
    the calls with no step, as `failed_searches`.
    """
    loss = objective.loss
    if constraint is None:
        raise TypeError(
            "natural_gradient needs constraint=, a symbolic measure of how far the parameters are "
            "from those before the step, such as a KL divergence."
        )
    slopes = _slopes(objective, constraint)

    def hessian_times(v: Tensor) -> Tensor:
        along = pt.add(
            *((x * part).sum() for x, part in zip(slopes, objective.parts(v), strict=True))
        )
        return objective.vector(objective.differentiate(along), settled=True) + damping * v

    rounding = max(float(np.finfo(x.dtype).eps) for x in (constraint, *params))
    s, curvature = _conjugate_gradients(hessian_times, objective.vector(grads), cg_steps, rounding)
    start = objective.vector(params)
    full = -learning_rate * pt.sqrt(2 * limit / pt.switch(curvature > 0, curvature, 1)) * s

    def trial(length: Tensor, found: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        there, distance = objective.at(start + length * full, loss, constraint)
        found = is_finite(there) & is_finite(distance) & (there < loss) & (distance <= limit)
        # A quadratic constraint puts the full step on the limit, and rounding decides which side.
        excess = distance / limit - 1
        grazed = (excess > 0) & (excess < rounding**0.5)
        factor = pt.switch(found, 1, pt.switch(grazed, 1 - 4 * excess - 16 * rounding, 0.5))
        return {"length": length * factor, "found": found}, found | ~(curvature > 0)

    end = repeated(trial, max_trials, length=1.0, found=np.False_)
    count_failure(state, objective.scalar(end["found"]))
    return objective.steps_to(start + end["length"] * full, params, end["found"])


def _slopes(objective: Objective, constraint: Tensor) -> list[Tensor]:
    try:
        return objective.differentiate(constraint, disconnected="raise")
    except DisconnectedInputError:
        raise ValueError(
            "natural_gradient's constraint must depend on every parameter, or else it cannot limit "
            "their steps. Leave the others to another rule with partition."
        ) from None


def _conjugate_gradients(
    times: Callable[[Tensor], Tensor], g: Tensor, most: int, rounding: float
) -> tuple[Tensor, Tensor]:
    """s with H·s = g, and sᵀ·H·s. It stops early at a direction that has no curvature."""

    def turn(
        s: Tensor, residual: Tensor, direction: Tensor, total: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        product, size = times(direction), (residual * residual).sum()
        curvature = (direction * product).sum()
        curved = is_finite(curvature) & (curvature > 0)
        length = size / pt.switch(curved, curvature, 1)
        residual = residual - length * product
        left = (residual * residual).sum()
        values = {"s": pt.switch(curved, s + length * direction, s), "residual": residual}
        values["direction"] = residual + left / pt.switch(size > 0, size, 1) * direction
        values["total"] = pt.switch(curved, total + length * size, total)
        return values, ~curved | (left <= rounding**1.5 * (g * g).sum())

    end = repeated(turn, most, s=pt.zeros_like(g), residual=g, direction=g, total=0.0)
    return end["s"], end["total"]
