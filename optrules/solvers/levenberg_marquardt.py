"""The Levenberg-Marquardt method."""

from typing import Annotated

import numpy as np
import pytensor.tensor as pt

from optrules.solvers.line_search import blocked
from optrules.toolkit import Kind, NonNegative, Objective, PositiveInt, SolverState, Tensor, solver

# The dampings on offer, as shares of one that is surely enough. Neighbours are 19% apart.
_DAMPINGS = np.append(2 ** -np.arange(0, 120, 0.25), 0)


class _Residuals(Kind):
    def clean(self, value: object, where: str) -> Tensor:
        if not isinstance(value, pt.TensorVariable) or not value.dtype.startswith("float"):
            raise TypeError(f"{where} must be a symbolic tensor of floats, not {value!r}.")
        return value


@solver(lambda size, **_: {"scale": np.zeros(size), "radius": np.array(0.0)})
def levenberg_marquardt(
    x: Tensor,
    g: Tensor,
    state: SolverState,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1,
    residuals: Annotated[Tensor | None, _Residuals()] = None,
    max_trials: PositiveInt = 30,
    max_entries: PositiveInt = 2**27,
    objective: Objective,
) -> tuple[Tensor, SolverState]:
    """Levenberg-Marquardt with a trust region (Moré, 1978), for the sum of squares of `residuals`.

    One call is one iteration. J is the Jacobian of r, and D has the largest norm that each of its
    columns has had, which makes the steps the same in any units.

        Δ = lr·argmin ‖r + J·δ‖² + λ·‖D·δ‖², for the least λ ≥ 0 that gives ‖D·δ‖ ≤ radius

    That is solved by the SVD of J·D⁻¹, so the condition number is not squared. The radius shrinks
    until the sum falls, and grows when the linear model is good. After `max_trials` there is no
    step. Inside `box` or `non_negative`, entries that press on a bound stay there.

    The step comes from the residuals alone, and not from the gradients, so weights and penalties go
    in the residuals. A Jacobian of more than `max_entries` raises `MemoryError`.
    """
    if residuals is None:
        raise TypeError("levenberg_marquardt needs residuals=, whose squares add up to the loss.")
    xp, bounds = objective.xp, objective.bounds

    def length(vector: Tensor) -> Tensor:
        return xp.dot(vector, vector) ** 0.5

    r, jacobian = objective.linearized(residuals, max_entries)
    columns, misfit = xp.sqrt((jacobian * jacobian).sum(axis=0)), length(r)
    usable = columns.sum() + misfit < np.inf
    scale = xp.maximum(state["scale"], xp.where(usable, columns, 0))
    divisor, free = xp.where(scale > 0, scale, 1), usable
    if bounds:
        usable = usable & ((bounds[0] <= x) & (x <= bounds[1])).all()
        free = usable & ~blocked(x, -xp.dot(r, jacobian), bounds)
    u, values, vt = objective.linalg.svd(xp.where(free, jacobian / divisor, 0), full_matrices=False)
    is_real = values > 1e-15 * values[0]
    pull, squares = is_real * values * xp.dot(r, u), xp.where(is_real, values * values, 1)
    noise = 4 * np.finfo(residuals.dtype).eps * misfit * (misfit + length(columns * x))

    def trial(radius: Tensor, point: Tensor, moved: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        steps = pull[:, None] / (squares[:, None] + _DAMPINGS * (length(pull) / radius))
        step = steps[:, ((steps * steps).sum(axis=0)[1:] <= radius**2).sum()]
        point = x - learning_rate * free * xp.dot(step, vt) / divisor
        point = xp.clip(point, *bounds) if bounds else point
        change, there = xp.dot(jacobian, point - x), objective.residuals_at(point, residuals)
        expected, fall = -xp.dot(change, 2 * r + change), xp.dot(r - there, r + there)
        # Where rounding hides the fall, the model is the better judge.
        hidden, is_downhill = (expected <= noise) & (abs(fall) <= noise), usable & (expected > 0)
        good, fair = (is_downhill & (hidden | (fall > k * expected)) for k in (0.75, 0.25))
        moved, taken = fair | is_downhill & (fall > 1e-4 * expected), length(step)
        radius = xp.where(fair, xp.maximum(radius, 2 * taken * good), taken / 4)
        values = {"radius": radius, "point": point, "moved": moved}
        return values, moved | ~usable | ~(length(change) > 0) & hidden

    first = length(scale * x)
    first = xp.where(state["radius"] > 0, state["radius"], xp.where(first > 0, first, misfit))
    end = objective.repeated(
        trial, max_trials, radius=xp.where(first > 0, first, 1), point=x, moved=np.False_
    )
    # After a failure it starts afresh.
    new = {"scale": scale, "radius": end["radius"]}
    new = {name: xp.where(end["moved"], value, 0) for name, value in new.items()}
    return xp.where(end["moved"], end["point"], x), new
