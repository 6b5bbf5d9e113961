"""Limited-memory BFGS."""

import math

import numpy as np
import pytensor.tensor as pt

from optrules.solvers.line_search import count_failure, wolfe
from optrules.toolkit import Fraction, NonNegative, Objective, PositiveInt, State, Tensor, rule


@rule(joint=True, searches=True)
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
    """
    for p in params:
        state[p].declare(**dict.fromkeys("sy", np.zeros((memory, *p.type.shape), p.dtype)))

    def pairs(name: str) -> Tensor:
        rows = [getattr(state[p], name).reshape((memory, math.prod(p.type.shape))) for p in params]
        return pt.concatenate([x.astype("float64") for x in rows], axis=1)

    start, g = objective.vector(params), objective.vector(grads)
    direction = -learning_rate * _two_loops(pairs("s"), pairs("y"), g, memory)
    found = wolfe(objective, start, direction, c1, c2, max_trials)
    s = found.point - start
    y = found.gradient - objective.vector(objective.grads, settled=True)
    curved = (s * y).sum() > 1e-10 * pt.sqrt((s * s).sum()) * pt.sqrt((y * y).sum())
    moved, curved = objective.scalar(found.moved), objective.scalar(curved)
    for name, vector in {"s": s, "y": y}.items():
        for p, new in zip(params, objective.given(objective.parts(vector)), strict=True):
            old = getattr(state[p], name)
            newer = pt.specify_shape(pt.concatenate([old[1:], new[None]]), old.type.shape)
            setattr(state[p], name, pt.switch(moved, pt.switch(curved, newer, old), 0))
    count_failure(state, moved)
    return objective.steps_to(found.point, params, found.moved)


def _two_loops(s: Tensor, y: Tensor, g: Tensor, memory: int) -> Tensor:
    """The modelled inverse Hessian times g. Rows are pairs, the newest last, and zero if unused.

    Each loop of the usual recursion is one triangular solve.
    """
    curvatures, eye = (s * y).sum(axis=1), np.eye(memory)
    diagonal = eye * pt.switch(curvatures > 0, curvatures, 1)
    upper = diagonal + pt.dot(s, y.T) * np.triu(1 - eye)
    known = curvatures[-1] > 0
    # With no pair yet, the first trial has length 1.
    divisor = pt.switch(known, (y[-1] * y[-1]).sum(), pt.sqrt((g * g).sum()))
    scale = pt.switch(known, curvatures[-1], 1) / pt.switch(divisor > 0, divisor, 1)

    def solve(matrix: Tensor, vector: Tensor, lower: bool) -> Tensor:
        return pt.linalg.solve_triangular(matrix, vector, lower=lower, check_finite=False)

    alphas = solve(upper, pt.dot(s, g), lower=False)
    r = scale * (g - pt.dot(alphas, y))
    return r + pt.dot(solve(upper.T, curvatures * alphas - pt.dot(y, r), lower=True), s)
