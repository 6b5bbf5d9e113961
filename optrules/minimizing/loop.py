"""The loop that `minimize` and `find_map` share."""

import numbers
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from optrules.minimizing.convergence import Progress, is_interrupt
from optrules.minimizing.on_arrays import solver_points
from optrules.minimizing.problem import Point, Problem
from optrules.minimizing.result import Result
from optrules.minimizing.watch import Watch
from optrules.solvers.lbfgs import lbfgs

_TOLERANCES = {"float64": 1e-6, "float32": 1e-3}


def check_limits(tolerance: object, max_steps: object) -> None:
    if tolerance is not None and not (
        isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < 1
    ):
        raise ValueError(f"tolerance must be a number above 0 and below 1, not {tolerance!r}.")
    if (
        not isinstance(max_steps, numbers.Real)
        or not float(max_steps).is_integer()
        or max_steps < 0
    ):
        raise ValueError(f"max_steps must be a whole number from 0 up, not {max_steps!r}.")


def run(
    problem: Problem,
    points_from: Callable[[Problem, Point, np.ndarray], Iterator[Point]],
    *,
    tolerance: float | None,
    max_steps: int,
    progressbar: bool,
    callback: Callable[[Result], object] | None = None,
    searches: bool = True,
    has_minimum: bool = True,
    restate: Callable[[Point, int], Problem] | None = None,
) -> tuple[Result, Point]:
    """Return the result and the best point, which the problem shows even after an error.

    `points_from` also gets the entries to hold. Unless the problem `has_minimum`, the rule runs
    until it rests. Then `lbfgs` finishes on the problem that `restate` gives.
    """
    watch = None
    try:
        with np.errstate(all="ignore"), Progress(progressbar) as progress:
            first = problem(np.clip(problem.start, *problem.bounds))
            tolerance = tolerance or _TOLERANCES[problem.dtype]
            watch = Watch(problem, first, tolerance, searches, has_minimum)
            reason, points = watch.fault(first), points_from(problem, first, watch.held)
            try:
                while reason is None and watch.steps < max_steps:
                    reason = watch.see(point := next(points))
                    if reason == "rested" and restate:
                        problem = restate(point, watch.steps)
                        points_from, reason = partial(solver_points, lbfgs), watch.take_up(problem)
                    if reason == "restart":
                        points, reason = points_from(problem, watch.best, watch.held), None
                    progress.show(f"step {watch.steps:,}, loss {watch.best.loss:.10g}")
                    if callback is not None:
                        problem.show((point.for_user or point).x)
                        reason = (_stops(callback(watch.result(point))) and "callback") or reason
                result = watch.verdict(reason or "max_steps")
            except BaseException as error:
                if not is_interrupt(error):
                    raise
                result = watch.verdict("interrupted")
            return result, watch.end
    finally:
        problem.show(watch.end.x if watch else problem.start)


def _stops(answer: object) -> bool:
    return isinstance(answer, bool | np.bool_) and bool(answer)
