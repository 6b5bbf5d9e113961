"""Work that is better left to PyTensor whole, such as a chain of matrix products."""

from collections.abc import Callable
from functools import reduce

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph

from optrules.graph import Tensor
from optrules.graph.precision import settle


def ordinary(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)` as one node, which no kernel cuts up and which compiling inlines."""
    settled = [settle(x) for x in tensors]
    inputs = [x.type() for x in settled]
    return OpFromGraph(inputs, [function(*inputs)], inline=True)(*settled)


def product(*matrices: Tensor) -> Tensor:
    """Their product, in their own precision and with its shape known."""
    shape = matrices[0].type.shape[0], matrices[-1].type.shape[1]
    return ordinary(lambda *x: pt.specify_shape(reduce(pt.dot, x), shape), *matrices)
