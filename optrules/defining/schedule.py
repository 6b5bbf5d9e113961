"""Makes a formula of the step count into a schedule that compares, pickles and saves."""

import functools
import inspect
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Annotated, Any, Concatenate, ParamSpec

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from optrules.defining.definition import Configured, Definition, OptionValues
from optrules.defining.kinds import WHOLE_NUMBER, Integer, Kind, Numeric, NumericValue
from optrules.graph import Scalar, Tensor
from optrules.graph.precision import settle, wide_literals
from optrules.graph.step_number import step_number

Options = ParamSpec("Options")


class _PartKind(Numeric):
    """A number or a schedule, which the formula is given as a function of its own k."""


class _PartsKind(_PartKind):
    """One for each stretch between boundaries."""

    def clean(self, value: object, where: str) -> tuple[NumericValue, ...]:
        return tuple(Numeric().clean(x, f"each of {where}") for x in _listed(value, where))


class _BoundariesKind(Integer):
    def clean(self, value: object, where: str) -> Any:
        steps = [WHOLE_NUMBER.clean(x, f"each of {where}") for x in _listed(value, where)]
        if not all(isinstance(x, int) for x in steps) or any(a > b for a, b in pairwise(steps)):
            raise ValueError(f"{where} must be whole numbers in rising order, not {value!r}.")
        return tuple(steps)

    from_text = Numeric.from_text


Part = Annotated[Any, _PartKind()]
Parts = Annotated[Any, _PartsKind()]
Boundaries = Annotated[Any, _BoundariesKind()]


class Schedule(Configured):
    def __init__(self, definition: Definition, options: OptionValues, inner: None = None) -> None:
        super().__init__(definition, options)
        boundaries = options.get("boundaries", ())
        for name, kind in definition.kinds.items():
            if isinstance(kind, _PartsKind) and len(options[name]) != len(boundaries) + 1:
                raise ValueError(
                    f"{definition.name} has {len(boundaries)} boundaries, so it needs "
                    f"{len(boundaries) + 1} {name}, not {len(options[name])}."
                )
        self.landmarks = (0, *boundaries, 2**62)  # Where an option checks its range.

    def __call__(self, k: Any) -> Any:
        """A number for an int, and a float64 expression for a symbolic k."""
        if not isinstance(k, Variable) and not _is_symbolic(self):
            with np.errstate(over="raise"):
                return float(self.at(float(k), np))
        with wide_literals():
            return pt.cast(self.at(pt.cast(k, "float64"), pt), "float64")

    def at(self, k: Any, xp: ModuleType) -> Any:
        """The value between whole steps too, from NumPy or `pytensor.tensor`."""

        def at(value: Scalar | Callable[..., Scalar], k: Any) -> Scalar:
            if isinstance(value, Schedule):  # It can be read between whole steps.
                return value.at(float(k) if xp is np else k, xp)
            if callable(value):
                return value(int(k) if xp is np else step_number(k.astype("int64")))
            return value

        options: OptionValues = {}
        for name, value in self.options.items():
            kind = self.definition.kinds[name]
            if isinstance(kind, _PartsKind):
                options[name] = [functools.partial(at, x) for x in value]
            else:
                options[name] = (
                    functools.partial(at, value) if isinstance(kind, _PartKind) else at(value, k)
                )
        return self.definition.function(k, xp, **options)


def _is_symbolic(value: object) -> bool:
    if isinstance(value, Schedule):
        value = tuple(value.options.values())
    return (
        any(map(_is_symbolic, value)) if isinstance(value, tuple) else isinstance(value, Variable)
    )


def _listed(value: object, where: str) -> list[object]:
    if not isinstance(value, list | tuple | range | np.ndarray):
        raise TypeError(f"{where} must be a list, not {value!r}.")
    return list(value)


def value_of(schedule: Callable[[Tensor], object], k: Tensor, kind: Kind, where: str) -> Scalar:
    """Any callable's value at the symbolic step count, as a number or a float64 scalar."""
    advice = (
        "Give a function of k, such as cosine(0.1, 1000). In your own, "
        "write pt.switch in place of if."
    )
    try:
        result = schedule(step_number(k))
    except TypeError as error:
        raise TypeError(f"The schedule for {where} failed: {error} {advice}") from error
    if callable(result):
        raise TypeError(f"The schedule for {where} gives {result!r}, not a scalar. {advice}")
    value = kind.clean(result, f"The value of the schedule for {where}")
    return settle(value).astype("float64") if isinstance(value, Variable) else value


def schedule(
    formula: Callable[Concatenate[Any, ModuleType, Options], Scalar],
) -> Callable[Options, Schedule]:
    """Register `formula(k, xp, options...)`, where `xp` is NumPy or `pytensor.tensor`."""
    definition = Definition(formula, "schedule")

    @functools.wraps(formula)
    def build(*args: Options.args, **options: Options.kwargs) -> Schedule:
        return Schedule(definition, definition.bind(args, options))

    build.__qualname__ = definition.name
    vars(build)["__signature__"] = inspect.Signature(definition.parameters)
    vars(build)["_definition"] = definition  # Earlier releases' pickles find the formula by it.
    return build
