"""Parameters to trace a rule on, when the user gives none."""

import numpy as np
import pytensor
from numpy.typing import DTypeLike
from pytensor.compile.sharedvalue import SharedVariable

from optrules.calling.rules import Rule
from optrules.stacks.stack import own_layers

# Large enough that reductions take two launches on a GPU, as they do in a real model.
_SHAPE = (300, 100)


def sample_parameters(rule: Rule[...], dtype: DTypeLike) -> list[SharedVariable]:
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")
    # A glob matches a parameter that is named after it.
    selected = dict.fromkeys(
        selector
        for layer in own_layers(rule)
        for name, value in layer.options.items()
        for selector in layer.definition.kinds[name].variables(value)
    )
    names = ["weight", "bias", *(x for x in selected if isinstance(x, str))]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, _SHAPE)
    if any(map(callable, selected)):  # A predicate most often tells vectors from matrices.
        shapes["bias"] = _SHAPE[1:]
    made = [pytensor.shared(np.zeros(shape, dtype), name) for name, shape in shapes.items()]
    return made + [x for x in selected if isinstance(x, SharedVariable)]
