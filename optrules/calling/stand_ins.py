"""Parameters to trace a rule on, when the user gives none."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.sharedvalue import SharedVariable

from optrules.calling.rules import Rule
from optrules.stacks.stack import walk

# Large enough that reductions take two launches on a GPU, as they do in a real model.
_SHAPE = (300, 100)


def sample_parameters(rule: Rule[Any], dtype: Any) -> list[SharedVariable]:
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")
    # A glob matches a parameter that is named after it.
    selected = list(dict.fromkeys(_selectors(rule)))
    names = dict.fromkeys(["weight", "bias", *(x for x in selected if isinstance(x, str))])
    made = [pytensor.shared(np.zeros(_SHAPE, dtype), name) for name in names]
    return made + [x for x in selected if isinstance(x, SharedVariable)]


def _selectors(rule: Rule[Any]) -> Iterator[Any]:
    for layer in (x for x in walk(rule) if isinstance(x, Rule)):
        for name, value in layer.options.items():
            yield from layer.definition.kinds[name].variables(value)
