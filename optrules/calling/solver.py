"""`solver`: a method that works on all the parameters as one vector."""

import functools
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pytensor.tensor as pt

from optrules.calling.decorators import rule
from optrules.calling.rules import Rule
from optrules.graph import Tensor
from optrules.graph.precision import settle
from optrules.state.access import State
from optrules.state.roles import Metric
from optrules.tracing.objective import Objective

# A point and the values of a state are NumPy arrays or tensors, as the caller chooses.
SolverState = dict[str, Any]
Start = Callable[..., dict[str, np.ndarray]]
Step = Callable[..., tuple[Any, SolverState]]
Values = TypeVar("Values", Tensor, np.ndarray)


class Solver(NamedTuple):
    start: Start
    step: Step


def solver(
    start: Start = lambda size, **options: {},
) -> Callable[[Step], Rule[...]]:
    """Make a rule of `step(x, g, state, t, *, options..., objective: Objective)`.

    `x` is all the parameters as one float64 vector, and `g` the gradient there. It returns the next
    point and the next `state`, which is a dict. `start(size, **options)` gives the first: NumPy
    scalars, and arrays whose last axis has the vector's `size`.

    `minimize` calls it on NumPy arrays, and a call of the rule on symbolic tensors. So use
    `objective.xp` in place of either library. `metrics` counts the calls that return `x` itself,
    as `failed_searches`.
    """

    def decorate(step: Step) -> Rule[...]:
        @functools.wraps(step)
        def joint(
            params: list[Tensor],
            grads: list[Tensor],
            state: State,
            t: Tensor,
            objective: Objective,
            **options: object,
        ) -> list[Tensor]:
            x, shapes = objective.vector(params), [state[p].shape_of_parameter for p in params]
            starts = start(x.type.shape[0], **options)
            old = {name: _joined(state, params, name, first) for name, first in starts.items()}
            point, new = step(
                x, objective.vector(grads), old, settle(t), objective=objective, **options
            )
            for name, first in starts.items():
                if not np.ndim(first):
                    setattr(state, name, objective.scalar(pt.as_tensor(new[name])))
                    continue
                for p, shape, part in zip(params, shapes, _cut(new[name], shapes), strict=True):
                    whole = (*first.shape[:-1], *shape)
                    setattr(
                        state[p], name, objective.tensor(part.reshape(whole).astype(p.dtype), whole)
                    )
            moved = pt.neq(point, x).any()
            count_failure(state, objective.scalar(moved))
            return objective.steps_to(point, params, moved)

        vars(joint)["solver"] = Solver(start, step)
        return rule(joint=True, searches=True, eager=True)(joint)

    return decorate


def count_failure(state: State, moved: Tensor) -> None:
    """Let `metrics` show the calls at which a search gave up, as `failed_searches`."""
    state.declare(failed_searches=Metric(np.array(0, "int64"), saved=False))
    state.failed_searches = state.failed_searches + ~moved


def _joined(state: State, params: list[Tensor], name: str, first: np.ndarray) -> Tensor:
    """A slot for the whole model, or else one for each parameter, so that checkpoints name them."""
    if not np.ndim(first):
        state.declare(**{name: np.asarray(first)})
        return getattr(state, name)
    shapes, pieces = [state[p].shape_of_parameter for p in params], []
    for p, shape, part in zip(params, shapes, _cut(first, shapes), strict=True):
        state[p].declare(**{name: part.reshape((*part.shape[:-1], *shape)).astype(p.dtype)})
        pieces.append(getattr(state[p], name).reshape(part.shape).astype("float64"))
    return pt.specify_shape(pt.concatenate(pieces, axis=-1), first.shape)


def _cut(values: Values, shapes: list[tuple[int, ...]]) -> list[Values]:
    ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [values[..., start:end] for start, end in pairwise(ends)]
