"""Limited-memory BFGS."""

import math
from types import ModuleType

import numpy as np

from optrules.solvers.line_search import wolfe
from optrules.toolkit import (
    Fraction,
    NonNegative,
    Objective,
    PositiveInt,
    SolverState,
    Tensor,
    solver,
)

# Sizes differ starkly if the SD of their logarithms is above the first of these, or for a single
# one if it is further than the second from their mean.
_WIDE, _OUTLYING = 1.5, math.log(100)


def _start(size: int, memory: int, **_: object) -> dict[str, np.ndarray]:
    pairs = {name: np.zeros((memory, size)) for name in "sy"}
    return pairs | {"end_loss": np.array(0.0), "same_batch": np.array(False)}


@solver(_start)
def lbfgs(
    x: Tensor,
    g: Tensor,
    state: SolverState,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1,
    memory: PositiveInt = 10,
    c1: Fraction = 1e-4,
    c2: Fraction = 0.9,
    max_trials: PositiveInt = 30,
    objective: Objective,
) -> tuple[Tensor, SolverState]:
    """L-BFGS (Liu and Nocedal, 1989), with the search of `line_search`. One call is one iteration.

    It models the curvature from the last `memory` steps and changes of gradient. Both ends of each
    change come from one call, so the batch may differ between calls. `learning_rate` scales the
    first trial. When a search fails, as it does at the optimum, it takes no step and forgets its
    pairs. A call costs one gradient, and one more for each trial.

    Where the pairs show that the parameters have very different scales, the model starts from a
    diagonal matrix, unless the batch has changed. Inside `box` or `non_negative`, entries that are
    about to meet a bound go straight to it, and the model moves the others (Bertsekas, 1982).
    """
    xp, bounds, s, y = objective.xp, objective.bounds, state["s"], state["y"]
    same_batch = _is_same_batch(objective, state, (s[-1] * y[-1]).sum())
    diagonal = _diagonal(xp, x, s, y, g, t, same_batch)
    if bounds:
        ahead = x - diagonal * g
        free = (bounds[0] < ahead) & (ahead < bounds[1]) | ~(abs(g) > 0)
        inside = _two_loops(objective, s * free, y * free, g * free, diagonal, memory)
        direction = xp.where(free, -inside, xp.clip(ahead, *bounds) - x)
    else:
        direction = -_two_loops(objective, s, y, g, diagonal, memory)
    found = wolfe(objective, x, learning_rate * direction, c1, c2, max_trials)

    newest = {"s": found.point - x, "y": found.gradient - objective.gradient}
    # A search that met no curvature went far beyond the model's step, so the model was wrong.
    kept = found.moved & _is_curved(**newest)
    pairs = {
        name: xp.where(kept, xp.concatenate([state[name][1:], row[None]]), 0)
        for name, row in newest.items()
    }
    point = xp.where(found.moved, found.point, x)
    return point, pairs | {"end_loss": found.loss, "same_batch": same_batch}


def _is_curved(s: Tensor, y: Tensor) -> Tensor:
    return (s * y).sum(axis=-1) > 1e-10 * abs(s * y).sum(axis=-1)


def _is_same_batch(objective: Objective, state: SolverState, curvature: Tensor) -> Tensor:
    """Whether each call since the oldest pair began at the loss at which the one before ended."""
    loss = objective.loss
    slack = 1e-3 * curvature + 16 * np.finfo(loss.dtype).eps * abs(loss)
    return ~(curvature > 0) | state["same_batch"] & (abs(loss - state["end_loss"]) <= slack)


def _diagonal(
    xp: ModuleType, start: Tensor, s: Tensor, y: Tensor, g: Tensor, t: Tensor, same_batch: Tensor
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


def _stark_differences(xp: ModuleType, sizes: Tensor) -> Tensor:
    """The sizes if they differ by orders of magnitude, and else ones. 0 counts as their mean."""
    known = (abs(sizes) > 0) & (abs(sizes) < np.inf)
    logs = xp.log(xp.where(known, abs(sizes), 1))
    middle = _ratio(xp, logs.sum(), known.sum())
    logs = known * (logs - middle)
    share = xp.clip(xp.sqrt(_ratio(xp, (logs**2).sum(), known.sum())) - _WIDE, 0, 1)
    usual = xp.clip(logs, -_OUTLYING, _OUTLYING)
    return xp.exp(logs - (1 - share) * usual + share * middle)


def _ratio(xp: ModuleType, a: Tensor, b: Tensor) -> Tensor:
    return a / xp.where(b > 0, b, 1)


def _two_loops(
    objective: Objective, s: Tensor, y: Tensor, g: Tensor, diagonal: Tensor, memory: int
) -> Tensor:
    """The modelled inverse Hessian times g. Each loop of the usual recursion is one solve."""
    xp, usable, eye = objective.xp, _is_curved(s, y)[:, None], np.eye(memory)
    s, y = s * usable, y * usable
    curvatures = (s * y).sum(axis=1)
    upper = eye * xp.where(curvatures > 0, curvatures, 1) + xp.dot(s, y.T) * np.triu(1 - eye)

    def solve(matrix: Tensor, vector: Tensor, lower: bool) -> Tensor:
        return objective.linalg.solve_triangular(matrix, vector, lower=lower, check_finite=False)

    alphas = solve(upper, xp.dot(s, g), lower=False)
    r = diagonal * (g - xp.dot(alphas, y))
    return r + xp.dot(solve(upper.T, curvatures * alphas - xp.dot(y, r), lower=True), s)
