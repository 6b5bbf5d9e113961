"""The loop that `minimize` and `find_map` share."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from optrules.core.convergence import Progress, is_interrupt
from optrules.minimizing.problem import Point, Problem
from optrules.minimizing.watch import Result, Watch

_TOLERANCES = {"float64": 1e-6, "float32": 1e-3}


def check_limits(tolerance: Any, max_steps: Any) -> None:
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
    points_from: Callable[[Point], Iterator[Point]],
    *,
    tolerance: float | None,
    max_steps: int,
    progressbar: bool,
    callback: Callable[[Result], Any] | None = None,
    bounds: Any = None,
    searches: bool = True,
    has_minimum: bool = True,
) -> tuple[Result, np.ndarray]:
    """Return the result and the best point, which the problem shows even after an error."""
    watch = None
    try:
        with np.errstate(all="ignore"), Progress(progressbar) as progress:
            first = problem(np.clip(problem.start, *bounds) if bounds else problem.start)
            tolerance = tolerance or _TOLERANCES[problem.dtype]
            watch = Watch(problem, first, bounds, tolerance, searches, has_minimum)
            reason, points = None if first.is_finite else "nan", points_from(first)
            try:
                while reason is None and watch.steps < max_steps:
                    reason = watch.see(point := next(points))
                    progress.show(f"step {watch.steps:,}, loss {watch.best.loss:.10g}")
                    if callback is not None:
                        problem.show(point.x)
                        reason = (_stops(callback(watch.result(point))) and "callback") or reason
            except BaseException as error:
                if not is_interrupt(error):
                    raise
                reason = "interrupted"
            return watch.verdict(reason or "max_steps"), watch.best.x
    finally:
        problem.show(watch.best.x if watch else problem.start)


def _stops(answer: Any) -> bool:
    return isinstance(answer, bool | np.bool_) and bool(answer)
