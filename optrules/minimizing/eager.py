"""Runs a rule that is declared `eager` on NumPy arrays, so that none of it is compiled."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy.linalg

from optrules.core.roles import Metric
from optrules.core.rules import Rule
from optrules.minimizing.problem import Point, Problem


class _NumPy:
    """NumPy, with the names that only `pytensor.tensor` has too."""

    linalg = scipy.linalg

    @staticmethod
    def specify_shape(x: np.ndarray, shape: Any) -> np.ndarray:
        return x

    def __getattr__(self, name: str) -> Any:
        if hasattr(np, name):
            return getattr(np, name)
        function, mode = getattr(pt, name), pytensor.Mode("py", None)
        return lambda *args, **options: function(*args, **options).eval(mode=mode)


def eager_points(
    rule: Rule[Any], problem: Problem, here: Point, held: np.ndarray
) -> Iterator[Point]:
    """The point after each step. The rule sees all parameters as one vector."""
    definition, state = rule._definition, _State(here.x.shape)
    low, high = (np.where(held, here.x, x) for x in problem.bounds)
    bounds = (low, high) if np.isfinite([low, high]).any() else None
    for t in count(1):
        objective = _Objective(problem, here, bounds)
        options = rule._options | dict.fromkeys(definition.objectives, objective)
        (step,) = definition.function([here.x], [here.gradient], state, np.int64(t), **options)
        # Most steps are from `steps_to`, whose end is known.
        is_known = np.array_equal(step, objective.end.x - here.x)
        here = objective.end if is_known else problem(np.clip(here.x + step, low, high))
        yield here


class _State:
    """Stands for both the whole model's state and the vector's. A slot starts as 0."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape_of_parameter = shape

    def __getitem__(self, _: Any) -> "_State":
        return vars(self).setdefault("_own", _State(self.shape_of_parameter))

    def __getattr__(self, name: str) -> Any:
        return np.zeros(())

    def declare(self, **starts: Any) -> None:
        for name, start in starts.items():
            vars(self).setdefault(name, start.start if isinstance(start, Metric) else start)


class _Objective:
    """As `toolkit.Objective`. `end` is where the step leads."""

    xp = _NumPy()

    def __init__(self, problem: Any, here: Point, bounds: Any) -> None:
        self._problem, self.bounds = problem, bounds
        self._here = self._lowest = self._last = self.end = here
        self.loss, self.gradient = np.dtype(problem.dtype).type(here.loss), here.gradient

    @staticmethod
    def repeated(body: Callable[..., Any], most: int, **values: Any) -> dict[str, Any]:
        for _ in range(most):
            values, stop = body(**values)
            if stop:
                break
        return values

    def loss_and_gradient_at(self, point: np.ndarray) -> tuple[Any, np.ndarray]:
        self._last = self._problem(point)
        if self._last.loss < self._lowest.loss:
            self._lowest = self._last
        return np.float64(self._last.loss), self._last.gradient

    def residuals_at(self, point: np.ndarray, residuals: Any) -> np.ndarray:
        return self._problem.residuals_at(point)

    def linearized(self, residuals: Any, most_entries: int) -> tuple[Any, Any]:
        return self._here.residuals, self._here.jacobian

    def vector(self, tensors: list[np.ndarray], settled: bool = False) -> np.ndarray:
        return np.broadcast_to(tensors[0], self._here.x.shape)

    def parts(self, vector: np.ndarray) -> list[np.ndarray]:
        return [vector]

    def given(self, tensors: list[np.ndarray]) -> list[np.ndarray]:
        return tensors

    def scalar(self, value: Any) -> Any:
        return value

    def steps_to(self, point: np.ndarray, params: Any, moved: Any) -> list[np.ndarray]:
        if moved:
            held = point.astype(self._problem.dtype)
            known = (x for x in (self._last, self._lowest) if np.array_equal(x.x, held))
            self.end = next(known, None) or self._problem(point)
        return [self.end.x - self._here.x]
