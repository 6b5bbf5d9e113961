"""Reads the parameters of an `Optimizer`."""

import numpy as np
import pytensor
from pytensor.compile.sharedvalue import SharedVariable

from optrules.arrays.views import view_of
from optrules.graph import Shape
from optrules.stacks.parameters import Parameter, labelled, shared_parameters

_COMPUTED_IN = {
    "float64": "float64",
    "float32": "float32",
    "bfloat16": "float32",
    "float16": "float32",
}


def read_parameters(params: object) -> tuple[list[Parameter], list[object]]:
    """The parameters, and their arrays, of which shared variables have none."""
    found = labelled(params)
    if all(isinstance(x, SharedVariable) for _, _, x in found):
        return shared_parameters(found), []
    parameters = []
    for position, (name, label, array) in enumerate(found):
        if isinstance(array, SharedVariable):
            raise TypeError(
                f"Parameter {label} is a shared variable. "
                "Give only arrays, or only shared variables."
            )
        view = view_of(array, f"Parameter {label}")
        if view.dtype not in _COMPUTED_IN:
            raise TypeError(
                f"Parameter {label} has dtype {view.dtype}. Use a float of 16, 32 or 64 bits."
            )
        parameters.append(standing_for(array, position, name, label, view.shape, view.dtype))
    return parameters, [array for _, _, array in found]


def standing_for(
    array: object, position: int, name: str | None, label: str, shape: Shape, dtype: str
) -> Parameter:
    # It holds no memory, and gives a selector's predicate what a shared variable would.
    blank = np.broadcast_to(np.zeros((), _COMPUTED_IN.get(dtype, "float32")), shape)
    variable = pytensor.shared(blank, name, shape=shape, borrow=True)
    return Parameter(variable, position, name, label, shape, array)
