"""Makes a formula of the step count into a schedule that compares, pickles and saves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from optrules.core.definition import Configured, Definition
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

    @property
    def ends(self) -> tuple[Any, Any]:
        """The first value and the last, which are checked against an option's range."""
        return self(0), self(2**62)


def schedule(formula: Callable[Concatenate[Any, Any, Options], Any]) -> Callable[Options, Schedule]:
    """Register `formula(k, xp, options...)`, where `xp` is NumPy or `pytensor.tensor`."""
    definition = Definition(formula, "schedule")

    @functools.wraps(formula)
    def build(*args: Options.args, **options: Options.kwargs) -> Schedule:
        return Schedule(definition, definition.bind(args, options))

    build.__signature__ = inspect.Signature(definition.parameters)  # type: ignore[attr-defined]
    return build
