"""Makes a formula of the step count into a schedule that compares, pickles and saves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from optrules.core.definition import Configured, Definition
from optrules.core.kinds import Kind, value_at
from optrules.graph import Tensor
from optrules.graph.precision import wide_literals

Options = ParamSpec("Options")


class Schedule(Configured):
    def __call__(self, k: Any) -> Any:
        """A number for an int, and a float64 expression for a symbolic k."""
        options = {name: x(k) if callable(x) else x for name, x in self._options.items()}
        if not any(isinstance(x, Variable) for x in (k, *options.values())):
            return float(self._definition.function(k, np, **options))
        with wide_literals():
            return self._definition.function(pt.cast(k, "float64"), pt, **options)


def value_of(schedule: Callable[[Any], Any], k: Tensor, kind: Kind, where: str) -> Any:
    """Any callable's value at the symbolic step count, as a number or a float64 scalar."""
    advice = (
        "Give a function of k, such as cosine(0.1, 1000). In your own, "
        "write pt.switch and pt.eq in place of if and ==."
    )
    try:
        result = schedule(k)
    except TypeError as error:
        raise TypeError(f"The schedule for {where} failed: {error} {advice}") from error
    if callable(result):
        raise TypeError(f"The schedule for {where} gives {result!r}, not a scalar. {advice}")
    result = kind.clean(result, f"The value of the schedule for {where}")
    if isinstance(result, Variable):
        return result.astype("float64")
    # `k == 0` is quietly False for a symbolic k.
    if any(value_at(schedule, step) not in (None, result) for step in (0, 1)):
        raise TypeError(f"The schedule for {where} ignores a symbolic k. {advice}")
    return result


def schedule(formula: Callable[Concatenate[Any, Any, Options], Any]) -> Callable[Options, Schedule]:
    """Register `formula(k, xp, options...)`, where `xp` is NumPy or `pytensor.tensor`."""
    definition = Definition(formula, "schedule")

    @functools.wraps(formula)
    def build(*args: Options.args, **options: Options.kwargs) -> Schedule:
        return Schedule(definition, definition.bind(args, options))

    build.__qualname__ = definition.name
    vars(build).update(
        __signature__=inspect.Signature(definition.parameters), _definition=definition
    )
    return build
