"""A loss as functions of one flat vector, each compiled only if it is used."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from optrules.graph import Tensor
from optrules.graph.jacobians import jacobian_times, too_large
from optrules.minimizing.cusps import cusps, lasting
from optrules.records.entries import overwrite
from optrules.stacks.parameters import Parameter

NOISE = 256  # Times the loss's own rounding. Sums that cancel are that much less exact.
_FEW_COLUMNS = 10  # Of a Jacobian. They cost less to compute than a gradient does to compile.
_MOST_DIFFERENCES = 100

Value = TypeVar("Value", float, np.ndarray)
Compiled = Callable[..., list[np.ndarray]]


class Point(NamedTuple):
    """`for_user` is the point to report, if this one belongs to a restated problem."""

    x: np.ndarray
    loss: float
    gradient: np.ndarray
    residuals: np.ndarray | None = None
    jacobian: np.ndarray | None = None
    for_user: "Point | None" = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(np.isfinite(self.gradient).all())


class Problem:
    """`labels` names the variable of each entry. `dtype` is the least exact that is in play."""

    start: np.ndarray
    labels: list[str]
    bounds: tuple[np.ndarray, np.ndarray]
    dtype = "float64"
    evaluations = 0

    @cached_property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    @property
    def is_differenced(self) -> bool:
        """Whether its Jacobian comes from differences."""
        return False

    def __call__(self, x: np.ndarray) -> Point:
        """A gradient of 0·∞ or ∞, at a finite loss, is replaced by differences."""
        point = self.as_written(x)
        broken = np.flatnonzero(~np.isfinite(point.gradient))
        if math.isfinite(point.loss) and len(broken) <= _MOST_DIFFERENCES:
            for i in broken.tolist():
                point.gradient[i] = self.chord(self.loss_at, point.x, point.loss, i)
        return point

    def as_written(self, x: np.ndarray) -> Point:
        """With the gradient that PyTensor gives."""
        raise NotImplementedError

    def loss_at(self, x: np.ndarray) -> float:
        return self.as_written(x).loss

    def residuals_at(self, x: np.ndarray) -> np.ndarray:
        raise TypeError("A solver that asks for residuals must have an option named residuals.")

    def gradient_at(self, x: np.ndarray) -> Point:
        """A point that need have no Jacobian."""
        return self(x)

    def with_lasting_slopes(self, point: Point, noise: float = 0) -> Point | None:
        """With chords across any cusps, or None. `noise` is the residuals' SD, if not their RMS."""
        x, r, jacobian = point.x, point.residuals, point.jacobian
        if r is None or jacobian is None or not (suspects := cusps(jacobian)):
            return None
        noise = max(noise or np.mean(r**2) ** 0.5, 1e3 * self.rounding(point).max())
        found = jacobian.copy()
        for i in suspects:
            chord = partial(self.chord, self.residuals_at, x, r, i)
            found[:, i] = lasting(found[:, i], chord, noise)
        return None if np.array_equal(found, jacobian) else point._replace(jacobian=found)

    def noise(self, point: Point) -> float:
        """How far rounding may move the loss."""
        share = NOISE * self.eps
        if point.residuals is not None and (squares := point.residuals @ point.residuals):
            share += 2 * (self.rounding(point) @ abs(point.residuals)) / squares
        return share * abs(point.loss)

    def rounding(self, point: Point) -> np.ndarray:
        """That of each residual, whose terms may be far larger than it, as on a high baseline."""
        assert point.jacobian is not None
        return self.eps * (abs(point.jacobian) @ abs(point.x))

    def show(self, x: np.ndarray) -> None:
        """Put the point where the user sees it."""

    def free_entries(self, point: Point) -> np.ndarray:
        """Those that do not press on a bound."""
        (low, high), x, g = self.bounds, point.x, point.gradient
        return ~((x <= low) & (g > 0) | (x >= high) & (g < 0) | (low == high))

    def chord(
        self,
        function: Callable[[np.ndarray], Value],
        x: np.ndarray,
        value: Value,
        entry: int,
        reach: float | None = None,
    ) -> Value:
        """A central difference, or a one-sided one at a bound or the edge of the domain."""
        if self.bounds[0][entry] == self.bounds[1][entry]:
            return 0 * value
        ends = []
        for length in np.array([-1, 1]) * (reach or self.eps ** (1 / 3) * (abs(x[entry]) or 1)):
            moved = x.copy()
            moved[entry] += length
            there = function(moved := np.clip(moved, *self.bounds))
            ends.append((moved[entry], there) if np.isfinite(there).all() else (x[entry], value))
        (left, before), (right, after) = ends
        return (after - before) / (right - left)


def no_bounds(count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.full(count, -np.inf), np.full(count, np.inf)


class SharedProblem(Problem):
    """A loss of shared variables, which it overwrites."""

    def __init__(
        self,
        loss: Tensor,
        grads: list[Tensor],
        params: list[Parameter],
        inputs: object,
        mode: Mode | str | None,
    ) -> None:
        self.loss, self._grads, self._params, self._mode = loss, grads, params, mode
        self._inputs = _checked_inputs(inputs)
        self.variables = [p.variable for p in params]
        sizes = [math.prod(p.shape) for p in params]
        self._ends = np.cumsum(sizes).tolist()
        self.labels = np.repeat([p.label for p in params], sizes).tolist()
        self.start, self.bounds = self.current(), no_bounds(sum(sizes))
        self._is_narrow = np.repeat([x.dtype == "float32" for x in self.variables], sizes)
        self.dtype = "float32" if self._is_narrow.any() or loss.dtype == "float32" else "float64"

    def as_written(self, x: np.ndarray) -> Point:
        x = self.moved_to(x)
        self.evaluations += 1
        try:
            loss, *grads = self._loss_and_grads()
        except np.linalg.LinAlgError:
            return Point(x, math.nan, np.full_like(x, np.nan))
        return Point(x, float(loss), flat(grads))

    def entries(self, params: list[Parameter]) -> np.ndarray:
        """Which entries of the vector belong to these parameters."""
        return np.repeat([p in params for p in self._params], np.diff([0, *self._ends]))

    def current(self) -> np.ndarray:
        return flat([x.get_value(borrow=True) for x in self.variables])

    def show(self, x: np.ndarray) -> None:
        for variable, part in zip(self.variables, self.parts(x), strict=True):
            overwrite(variable, part)

    def compiled(
        self, outputs: list[Tensor], *more: Tensor, updates: Mapping[Tensor, Tensor] | None = None
    ) -> Compiled:
        """With the user's inputs given. Random draws stay the same from call to call."""
        updates = dict(updates or {})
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
        return [self.loss, *self._grads]

    @cached_property
    def _loss_and_grads(self) -> Compiled:
        return self.compiled(self.loss_and_grads)

    def moved_to(self, x: np.ndarray) -> np.ndarray:
        """The point as the parameters hold it."""
        self.show(x)
        return self.current() if self.dtype == "float32" else x

    def parts(self, x: np.ndarray) -> list[np.ndarray]:
        spans = zip(self._params, [0, *self._ends], self._ends, strict=False)
        return [x[start:end].reshape(p.shape) for p, start, end in spans]


class SumOfSquares(Problem):
    """One compiled function gives the loss, the residuals and one column of their Jacobian."""

    def __init__(self, whole: SharedProblem, name: str, residuals: Tensor, most: int) -> None:
        self.start, self.labels, self.dtype = whole.start, whole.labels, whole.dtype
        self.bounds = whole.bounds
        self._whole, self._name, self._most = whole, name, most
        if set(whole.variables).isdisjoint(graph_inputs([residuals])):
            raise ValueError(f"{name}'s residuals do not depend on the parameters.")
        directions = [x.type() for x in whole.variables]
        column = jacobian_times(residuals, whole.variables, directions)
        self._function = whole.compiled([whole.loss, residuals, column], *directions)
        self._multiple: float | None = None

    def __call__(self, x: np.ndarray) -> Point:
        x, count = self._whole.moved_to(x), len(x)
        loss, r, _ = self._along(0)
        if max(r.size, count) * count > self._most:
            raise MemoryError(too_large(self._name, count, self._most))
        jacobian = np.empty((r.size, count), order="F")
        for i in range(count):
            jacobian[:, i] = column = self._along(i)[2]
            if math.isfinite(loss) and not (known := np.isfinite(column)).all():
                jacobian[:, i] = np.where(known, column, self.chord(self.residuals_at, x, r, i))
        reach = np.linalg.norm(jacobian, axis=0) @ abs(x)
        factor = self._factor(loss, r @ r, self.eps * reach**2)
        return Point(x, loss, 2 * factor * (r @ jacobian), r, jacobian)

    def loss_at(self, x: np.ndarray) -> float:
        return self._values_at(x)[0]

    def residuals_at(self, x: np.ndarray) -> np.ndarray:
        return self._values_at(x)[1]

    def gradient_at(self, x: np.ndarray) -> Point:
        self.evaluations += 1
        return self(x) if len(x) <= _FEW_COLUMNS else self._whole(x)

    def show(self, x: np.ndarray) -> None:
        self._whole.show(x)

    def _values_at(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        self._whole.show(x)
        self.evaluations += 1
        return self._along(0)[:2]

    def _along(self, entry: int) -> tuple[float, np.ndarray, np.ndarray]:
        parts = self._whole.parts(np.eye(1, len(self.start), entry)[0])
        given = (x.astype(v.dtype) for x, v in zip(parts, self._whole.variables, strict=True))
        loss, r, column = self._function(*given)
        return float(loss), flat([r]), flat([column])

    def _factor(self, loss: float, total: float, rounding: float) -> float:
        """The loss over the sum of squares, which must be one constant."""
        if self._multiple is None:
            if not (rounding < total < np.inf and math.isfinite(loss)):
                return 1.0
            self._multiple = loss / total
        allowed = self._multiple * (self.eps**0.5 * total + rounding)
        if abs(loss - self._multiple * total) > allowed:
            raise ValueError(
                f"{self._name} minimizes the sum of the squared residuals, but the loss is not a "
                "multiple of that. Put weights and penalties in the residuals, or use lbfgs."
            )
        return self._multiple


def flat(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in arrays], dtype="float64")


def _checked_inputs(inputs: object) -> dict[Tensor, object]:
    if not isinstance(inputs, Mapping) or not all(isinstance(x, Variable) for x in inputs):
        raise TypeError(f"inputs must map symbolic variables to their values, not {inputs!r}.")
    values = {}
    for x, value in inputs.items():
        try:
            values[x] = x.type.filter(value, allow_downcast="float" in getattr(x, "dtype", ""))
        except (TypeError, ValueError) as error:
            raise TypeError(f"The value for the input {x} does not fit {x.type}: {error}") from None
    return values
