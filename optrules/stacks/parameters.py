"""Reads and checks the parameters of a call."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.tensor.type import DenseTensorType

from optrules.graph import Shape, Tensor
from optrules.graph.overlaps import overlapping


@dataclass(frozen=True, eq=False)
class Parameter:
    """`label` is the name, with the position added where the name is missing or repeated.

    If the user gave an `array`, `variable` only stands for it. Only an array that is spread
    over ranks has a `sharded_axis`, along which it is saved in slices even if each rank has all.
    """

    variable: Tensor
    position: int
    name: str | None
    label: str
    shape: Shape
    array: Any = None
    sharded_axis: int | None = None

    def slice_size(self, axis: int) -> int:
        return math.prod(self.shape[:axis] + self.shape[axis + 1 :])


@dataclass(frozen=True)
class Arguments:
    """A frozen parameter's gradient is None.

    If gradients may be missing, `present` has a boolean for each of the parameters.
    """

    params: list[Parameter]
    grads: list[Tensor]
    loss: Tensor | None
    present: Tensor | None = None


def as_list(values: object) -> list[Any]:
    """A lone array, of any library, is a list of one."""
    if not isinstance(values, Iterable) or isinstance(values, str) or hasattr(values, "shape"):
        return [values]
    return list(values)


class Named(list[tuple[str | None, Any]]):
    """Parameters with their names, which may be missing or repeated."""


def labelled(params: object) -> list[tuple[str | None, str, Any]]:
    """Each parameter's name, its label and itself."""
    names: list[str | None]
    if isinstance(params, Named):
        names, variables = [name for name, _ in params], [x for _, x in params]
    elif isinstance(params, Mapping):
        names, variables = [str(name) for name in params], list(params.values())
    else:
        variables = as_list(params)
        names = [x.name if isinstance(x, Variable) else None for x in variables]
    if not variables:
        raise ValueError("params is empty. Give at least one parameter to train.")
    uses = Counter(names)
    return [
        (name, name if name and uses[name] == 1 else f"{name or ''}#{position}", variable)
        for position, (name, variable) in enumerate(zip(names, variables, strict=True))
    ]


def shared_parameters(found: Iterable[tuple[str | None, str, object]]) -> list[Parameter]:
    parameters: dict[Tensor, Parameter] = {}
    for position, (name, label, variable) in enumerate(found):
        if not isinstance(variable, SharedVariable):
            raise TypeError(
                f"Parameter {label} is a {type(variable).__name__}, not a shared variable. "
                "Make it with pytensor.shared."
            )
        dense = isinstance(variable.type, DenseTensorType)
        if not dense or variable.type.dtype not in ("float32", "float64"):
            raise TypeError(
                f"Parameter {label} has type {variable.type}. "
                "Make it from a dense float32 or float64 array."
            )
        if variable in parameters:
            raise ValueError(
                f"Parameter {label} is repeated: it is also at position "
                f"{parameters[variable].position}. List each parameter once."
            )
        shape = variable.get_value(borrow=True).shape
        parameters[variable] = Parameter(variable, position, name, label, shape)
    return list(parameters.values())


def refuse_shared_memory(parameters: list[Parameter], trained: list[Parameter]) -> None:
    for i, j in overlapping([p.variable.get_value(borrow=True) for p in parameters]):
        first, second = parameters[i], parameters[j]
        if first in trained or second in trained:
            raise ValueError(
                f"Parameters {first.label} and {second.label} share memory, so a step on one would "
                "move the other. Give each its own array, or tie weights by using one variable."
            )
