"""Limited-memory BFGS."""

import math
from typing import Any

import numpy as np

from optrules.solvers.line_search import count_failure, wolfe
from optrules.toolkit import Fraction, NonNegative, Objective, PositiveInt, State, Tensor, rule

# Sizes differ starkly if the SD of their logarithms is above the first of these, or for a single
# one if it is further than the second from their mean.
_WIDE, _OUTLYING = 1.5, math.log(100)


@rule(joint=True, searches=True, eager=True)
def lbfgs(
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1,
    memory: PositiveInt = 10,
    c1: Fraction = 1e-4,
    c2: Fraction = 0.9,
    max_trials: PositiveInt = 30,
    objective: Objective,
) -> list[Tensor]:
    """L-BFGS (Liu and Nocedal, 1989), with the search of `line_search`. One call is one iteration.

    It models the curvature from the last `memory` steps and changes of gradient. Both ends of each
    change come from one call, so the batch may differ between calls. `learning_rate` scales the
    first trial. When a search fails, as it does at the optimum, it takes no step and forgets its
    pairs. A call costs one gradient, and one more for each trial.

    Where the pairs show that the parameters have very different scales, the model starts from a
    diagonal matrix, unless the batch has changed. Inside `box` or `non_negative`, entries that are
    about to meet a bound go straight to it, and the model moves the others (Bertsekas, 1982).
    """
    xp, bounds = objective.xp, objective.bounds
    shapes = [state[p].shape_of_parameter for p in params]
    for p, shape in zip(params, shapes, strict=True):
        state[p].declare(**dict.fromkeys("sy", np.zeros((memory, *shape), p.dtype)))
    state.declare(end_loss=np.array(0.0), same_batch=np.array(False))

    def pairs(name: str) -> Tensor:
        own = zip(params, shapes, strict=True)
        rows = [getattr(state[p], name).reshape((memory, math.prod(x))) for p, x in own]
        return xp.concatenate([x.astype("float64") for x in rows], axis=1)

    start, g, s, y = objective.vector(params), objective.vector(grads), pairs("s"), pairs("y")
    same_batch = _is_same_batch(objective, state, (s[-1] * y[-1]).sum())
    diagonal = _diagonal(xp, start, s, y, g, t, same_batch)
    if bounds:
        ahead = start - diagonal * g
        free = (bounds[0] < ahead) & (ahead < bounds[1]) | ~(abs(g) > 0)
        inside = _two_loops(xp, s * free, y * free, g * free, diagonal, memory)
        direction = xp.where(free, -inside, xp.clip(ahead, *bounds) - start)
    else:
        direction = -_two_loops(xp, s, y, g, diagonal, memory)
    found = wolfe(objective, start, learning_rate * direction, c1, c2, max_trials)

    s, y = found.point - start, found.gradient - objective.gradient
    # A search that met no curvature went far beyond the model's step, so the model was wrong.
    moved, kept = objective.scalar(found.moved), objective.scalar(found.moved & _is_curved(s, y))
    for name, vector in {"s": s, "y": y}.items():
        for p, shape, new in zip(
            params, shapes, objective.given(objective.parts(vector)), strict=True
        ):
            old = getattr(state[p], name)
            newer = xp.specify_shape(xp.concatenate([old[1:], new[None]]), (memory, *shape))
            setattr(state[p], name, xp.where(kept, newer, 0))
    state.end_loss, state.same_batch = objective.scalar(found.loss), objective.scalar(same_batch)
    count_failure(state, moved)
    return objective.steps_to(found.point, params, found.moved)


def _is_curved(s: Tensor, y: Tensor) -> Tensor:
    return (s * y).sum(axis=-1) > 1e-10 * abs(s * y).sum(axis=-1)


def _is_same_batch(objective: Objective, state: State, curvature: Tensor) -> Tensor:
    """Whether each call since the oldest pair began at the loss at which the one before ended."""
    loss = objective.loss
    slack = 1e-3 * curvature + 16 * np.finfo(loss.dtype).eps * abs(loss)
    return ~(curvature > 0) | state.same_batch & (abs(loss - state.end_loss) <= slack)


def _diagonal(
    xp: Any, start: Tensor, s: Tensor, y: Tensor, g: Tensor, t: Tensor, same_batch: Tensor
) -> Tensor:
    """The inverse Hessian that the model starts from. Rows are pairs, and zero if unused."""
    curvatures = (s * y).sum(axis=1)
    weights = _ratio(xp, curvatures > 0, curvatures)
    # Rounding may have swallowed a small change of gradient.
    changes = xp.dot(weights, y**2 + (1e-15 * g) ** 2)
    shape = _stark_differences(xp, xp.sqrt(_ratio(xp, xp.dot(weights, s**2), changes)))
    # An entry that earlier batches hardly used would seem to have no curvature.
    shape = xp.where(same_batch, shape, 1)
    fitted = shape * _ratio(xp, curvatures[-1], (shape * y[-1] ** 2).sum())
    # With no pair, the first trial has length 1. In turn, that is in units of the parameters' own
    # sizes where those differ starkly, and in plain units.
    shape, top = xp.where(t % 2 > 0, _stark_differences(xp, start) ** 2, 1), abs(g).max()
    guessed = _ratio(xp, shape, top * xp.sqrt((shape * _ratio(xp, g, top) ** 2).sum()))
    return xp.where(curvatures[-1] > 0, fitted, guessed)


def _stark_differences(xp: Any, sizes: Tensor) -> Tensor:
    """The sizes if they differ by orders of magnitude, and else ones. 0 counts as their mean."""
    known = (abs(sizes) > 0) & (abs(sizes) < np.inf)
    logs = xp.log(xp.where(known, abs(sizes), 1))
    middle = _ratio(xp, logs.sum(), known.sum())
    logs = known * (logs - middle)
    share = xp.clip(xp.sqrt(_ratio(xp, (logs**2).sum(), known.sum())) - _WIDE, 0, 1)
    usual = xp.clip(logs, -_OUTLYING, _OUTLYING)
    return xp.exp(logs - (1 - share) * usual + share * middle)


def _ratio(xp: Any, a: Tensor, b: Tensor) -> Tensor:
    return a / xp.where(b > 0, b, 1)


def _two_loops(xp: Any, s: Tensor, y: Tensor, g: Tensor, diagonal: Tensor, memory: int) -> Tensor:
    """The modelled inverse Hessian times g. Each loop of the usual recursion is one solve."""
    usable, eye = _is_curved(s, y)[:, None], np.eye(memory)
    s, y = s * usable, y * usable
    curvatures = (s * y).sum(axis=1)
    upper = eye * xp.where(curvatures > 0, curvatures, 1) + xp.dot(s, y.T) * np.triu(1 - eye)

    def solve(matrix: Tensor, vector: Tensor, lower: bool) -> Tensor:
        return xp.linalg.solve_triangular(matrix, vector, lower=lower, check_finite=False)

    alphas = solve(upper, xp.dot(s, g), lower=False)
    r = diagonal * (g - xp.dot(alphas, y))
    return r + xp.dot(solve(upper.T, curvatures * alphas - xp.dot(y, r), lower=True), s)
