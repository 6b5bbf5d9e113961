"""Runs a solver on NumPy arrays, so that none of it is compiled."""

from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
import scipy.linalg

from optrules.calling.rules import Rule
from optrules.calling.solver import Solver
from optrules.defining.definition import Definition
from optrules.graph import Tensor
from optrules.minimizing.problem import Point, Problem


def solver_of(definition: Definition) -> Solver | None:
    return getattr(definition.function, "solver", None) if definition.eager else None


def solver_points(
    rule: Rule[...], problem: Problem, here: Point, held: np.ndarray
) -> Iterator[Point]:
    """The point after each step."""
    solver = solver_of(rule.definition)
    assert solver is not None
    low, high = (np.where(held, here.x, x) for x in problem.bounds)
    bounds = (low, high) if np.isfinite([low, high]).any() else None
    state = solver.start(len(here.x), **rule.options)
    for t in count(1):
        objective = ArrayObjective(problem, here, bounds)
        x, state = solver.step(here.x, here.gradient, state, t, objective=objective, **rule.options)
        yield (here := objective.point_at(np.clip(x, *bounds) if bounds else x))


class ArrayObjective:
    """What a solver may ask of a `toolkit.Objective`, at the point `here`."""

    xp, linalg = np, scipy.linalg

    def __init__(
        self, problem: Problem, here: Point, bounds: tuple[np.ndarray, np.ndarray] | None
    ) -> None:
        self._problem, self.bounds = problem, bounds
        self._here = self._lowest = self._last = here
        self.loss, self.gradient = np.dtype(problem.dtype).type(here.loss), here.gradient

    @staticmethod
    def repeated(
        body: Callable[..., tuple[dict[str, object], bool]], most: int, **values: object
    ) -> dict[str, object]:
        for _ in range(most):
            values, stop = body(**values)
            if stop:
                break
        return values

    def loss_and_gradient_at(self, point: np.ndarray) -> tuple[np.float64, np.ndarray]:
        self._last = self._problem(point)
        if self._last.loss < self._lowest.loss:
            self._lowest = self._last
        return np.float64(self._last.loss), self._last.gradient

    def residuals_at(self, point: np.ndarray, residuals: Tensor) -> np.ndarray:
        return self._problem.residuals_at(point)

    def linearized(self, residuals: Tensor, most_entries: int) -> tuple[np.ndarray | None, ...]:
        return self._here.residuals, self._here.jacobian

    def point_at(self, x: np.ndarray) -> Point:
        """A step nearly always ends at a point that was tried."""
        held = x.astype(self._problem.dtype).astype("float64").tobytes()
        tried = {each.x.tobytes(): each for each in (self._lowest, self._last, self._here)}
        return tried.get(held) or self._problem(x)
