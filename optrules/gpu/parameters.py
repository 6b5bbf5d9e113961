"""Reads the parameters of `gpu.Optimizer` and `gpu.source`."""

from typing import Any

import numpy as np
import pytensor
from pytensor.compile.sharedvalue import SharedVariable

from optrules.core.arguments import Parameter, labelled, shared_parameters
from optrules.gpu.arrays import is_on_device, view_of


def read(params: Any) -> tuple[list[Parameter], list[Any]]:
    """The parameters, and their device arrays, of which shared variables have none."""
    found = labelled(params)
    if all(isinstance(x, SharedVariable) for _, _, x in found):
        return shared_parameters(found), []
    parameters = []
    for position, (name, label, array) in enumerate(found):
        if not is_on_device(array):
            raise TypeError(
                f"Parameter {label} is a {type(array).__name__} with no __cuda_array_interface__. "
                "Give only arrays that are on the GPU, or only shared variables."
            )
        view = view_of(array, f"Parameter {label}")
        if view.dtype not in ("float32", "float64"):
            raise TypeError(f"Parameter {label} has dtype {view.dtype}. Use float32 or float64.")
        # It holds no memory, and gives a selector's predicate what a shared variable would.
        blank = np.broadcast_to(np.zeros((), view.dtype), view.shape)
        variable = pytensor.shared(blank, name, shape=view.shape, borrow=True)
        parameters.append(Parameter(variable, position, name, label, view.shape))
    return parameters, [array for _, _, array in found]
