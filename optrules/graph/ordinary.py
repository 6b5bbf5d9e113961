"""Work that is better left to PyTensor whole, such as a chain of matrix products."""

from collections.abc import Callable
from functools import reduce

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph

from optrules.graph import Tensor
from optrules.graph.precision import settle


class _Ordinary(OpFromGraph):
    def __str__(self) -> str:
        return self.name


def ordinary(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)` as one node, which no kernel cuts up and which compiling inlines."""
    settled = [settle(x) for x in tensors]
    inputs = [x.type() for x in settled]
    name = getattr(getattr(function, "func", function), "__name__", "a function")
    return _Ordinary(inputs, [function(*inputs)], inline=True, name=name.strip("_"))(*settled)


def product(*matrices: Tensor) -> Tensor:
    """Their product, in their own precision and with its shape known."""
    shape = matrices[0].type.shape[0], matrices[-1].type.shape[1]

    def matrix_product(*factors: Tensor) -> Tensor:
        return pt.specify_shape(reduce(pt.dot, factors), shape)

    return ordinary(matrix_product, *matrices)
