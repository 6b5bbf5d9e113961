"""A loss as functions of one flat vector, each compiled only if it is used."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from optrules.core.arguments import Parameter
from optrules.core.entries import overwrite
from optrules.graph import Tensor
from optrules.graph.jacobians import jacobian_times, too_large


class Point(NamedTuple):
    x: np.ndarray
    loss: float
    gradient: np.ndarray
    residuals: np.ndarray | None = None
    jacobian: np.ndarray | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(np.isfinite(self.gradient).all())


class Problem:
    """`labels` names the variable of each entry. `dtype` is the least exact that is in play."""

    start: np.ndarray
    labels: list[str]
    dtype = "float64"
    evaluations = 0

    def __call__(self, x: np.ndarray) -> Point:
        raise NotImplementedError

    def show(self, x: np.ndarray) -> None:
        """Put the point where the user sees it."""


class SharedProblem(Problem):
    """A loss of shared variables, which it overwrites."""

    def __init__(
        self, loss: Tensor, grads: list[Tensor], params: list[Parameter], inputs: Any, mode: Any
    ) -> None:
        self._loss, self._grads, self._params, self._mode = loss, grads, params, mode
        self._inputs = _checked_inputs(inputs)
        self._variables = [p.variable for p in params]
        sizes = [math.prod(p.shape) for p in params]
        self._ends = np.cumsum(sizes).tolist()
        self.labels = np.repeat([p.label for p in params], sizes).tolist()
        self.start = self.current()
        self._is_narrow = np.repeat([x.dtype == "float32" for x in self._variables], sizes)
        self.dtype = "float32" if self._is_narrow.any() or loss.dtype == "float32" else "float64"

    def __call__(self, x: np.ndarray) -> Point:
        x = self._moved_to(x)
        self.evaluations += 1
        try:
            loss, *grads = self._loss_and_grads()
        except np.linalg.LinAlgError:
            return Point(x, math.nan, np.full_like(x, np.nan))
        return Point(x, float(loss), flat(grads))

    def current(self) -> np.ndarray:
        return flat([x.get_value(borrow=True) for x in self._variables])

    def show(self, x: np.ndarray) -> None:
        for variable, part in zip(self._variables, self._parts(x), strict=True):
            overwrite(variable, part)

    def compiled(
        self, outputs: list[Tensor], *more: Tensor, updates: Any = ()
    ) -> Callable[..., Any]:
        """With the user's inputs given. Random draws stay the same from call to call."""
        updates = dict(updates)
        for x in graph_inputs([*outputs, *updates.values()]):
            if getattr(x, "default_update", None) is not None:
                updates.setdefault(x, x)
            if not isinstance(x, SharedVariable | Constant) and x not in {*self._inputs, *more}:
                raise ValueError(
                    f"The loss needs a value for {x}. Give it as inputs={{{x}: value}}."
                )
        function = pytensor.function(
            [*self._inputs, *more],
            outputs,
            mode=self._mode,
            on_unused_input="ignore",
            trust_input=True,
            updates=updates,
        )
        return lambda *values: function(*self._inputs.values(), *values)

    @property
    def loss_and_grads(self) -> list[Tensor]:
        return [self._loss, *self._grads]

    @cached_property
    def _loss_and_grads(self) -> Callable[..., Any]:
        return self.compiled(self.loss_and_grads)

    def _moved_to(self, x: np.ndarray) -> np.ndarray:
        """The point as the parameters hold it."""
        self.show(x)
        return self.current() if self.dtype == "float32" else x

    def _parts(self, x: np.ndarray) -> list[np.ndarray]:
        spans = zip(self._params, [0, *self._ends], self._ends, strict=False)
        return [x[start:end].reshape(p.shape) for p, start, end in spans]


class SumOfSquares(Problem):
    """One compiled function gives the loss, the residuals and one column of their Jacobian."""

    def __init__(self, whole: SharedProblem, name: str, residuals: Tensor, most: int) -> None:
        self.start, self.labels, self.dtype = whole.start, whole.labels, whole.dtype
        self._whole, self._name, self._most = whole, name, most
        if set(whole._variables).isdisjoint(graph_inputs([residuals])):
            raise ValueError(f"{name}'s residuals do not depend on the parameters.")
        directions = [x.type() for x in whole._variables]
        column = jacobian_times(residuals, whole._variables, directions)
        self._function = whole.compiled([whole._loss, residuals, column], *directions)
        self._multiple: float | None = None

    def __call__(self, x: np.ndarray) -> Point:
        x, count = self._whole._moved_to(x), len(x)
        loss, r, _ = self._along(0)
        if max(r.size, count) * count > self._most:
            raise MemoryError(too_large(self._name, count, self._most))
        jacobian = np.empty((r.size, count), order="F")
        for i in range(count):
            jacobian[:, i] = self._along(i)[2]
        reach = np.linalg.norm(jacobian, axis=0) @ abs(x)
        factor = self._factor(loss, r @ r, np.finfo(self.dtype).eps * reach**2)
        return Point(x, loss, 2 * factor * (r @ jacobian), r, jacobian)

    def residuals_at(self, x: np.ndarray) -> np.ndarray:
        self._whole.show(x)
        self.evaluations += 1
        return self._along(0)[1]

    def show(self, x: np.ndarray) -> None:
        self._whole.show(x)

    def _along(self, entry: int) -> tuple[float, np.ndarray, np.ndarray]:
        parts = self._whole._parts(np.eye(1, len(self.start), entry)[0])
        given = (x.astype(v.dtype) for x, v in zip(parts, self._whole._variables, strict=True))
        loss, r, column = self._function(*given)
        return float(loss), flat([r]), flat([column])

    def _factor(self, loss: float, total: float, rounding: float) -> float:
        """The loss over the sum of squares, which must be one constant."""
        if self._multiple is None:
            if not (rounding < total < np.inf and math.isfinite(loss)):
                return 1.0
            self._multiple = loss / total
        allowed = self._multiple * (np.finfo(self.dtype).eps ** 0.5 * total + rounding)
        if abs(loss - self._multiple * total) > allowed:
            raise ValueError(
                f"{self._name} minimizes the sum of the squared residuals, but the loss is not a "
                "multiple of that. Put weights and penalties in the residuals, or use lbfgs."
            )
        return self._multiple


def flat(arrays: list[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in arrays], dtype="float64")


def _checked_inputs(inputs: Any) -> dict[Tensor, Any]:
    if not isinstance(inputs, Mapping) or not all(isinstance(x, Variable) for x in inputs):
        raise TypeError(f"inputs must map symbolic variables to their values, not {inputs!r}.")
    values = {}
    for x, value in inputs.items():
        try:
            values[x] = x.type.filter(value, allow_downcast="float" in getattr(x, "dtype", ""))
        except (TypeError, ValueError) as error:
            raise TypeError(f"The value for the input {x} does not fit {x.type}: {error}") from None
    return values
