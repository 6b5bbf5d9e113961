"""`gpu.source`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.sharedvalue import SharedVariable

from optrules.core.rules import Rule
from optrules.core.stack import walk
from optrules.gpu import parameters
from optrules.gpu.grid import lay_out
from optrules.gpu.standalone import printable, standalone
from optrules.plan.variants import with_fault

# Large enough that reductions take two launches, as they do in a real model.
_SHAPE = (300, 100)


def source(rule: Rule[Any], dtype: Any = "float32", *, params: Any = None) -> str:
    """The CUDA C++ that runs `rule`. It needs no GPU.

    The text holds no sizes or hyperparameters. It is for a small model of matrices in
    `dtype`, or else for `params`, given as to `Optimizer`.
    """
    rule = printable(rule)
    found, _ = parameters.read(_sample(rule, dtype) if params is None else params)
    return lay_out(with_fault(standalone(rule, found).flow), {}).source


def _sample(rule: Rule[Any], dtype: Any) -> list[SharedVariable]:
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")
    # A glob matches a parameter that is named after it.
    selected = list(dict.fromkeys(_selectors(rule)))
    names = dict.fromkeys(["weight", "bias", *(x for x in selected if isinstance(x, str))])
    made = [pytensor.shared(np.zeros(_SHAPE, dtype), name) for name in names]
    return made + [x for x in selected if isinstance(x, SharedVariable)]


def _selectors(rule: Rule[Any]) -> Iterator[Any]:
    for layer in walk(rule):
        for name, value in layer._options.items():
            yield from layer._definition.kinds[name].variables(value)
