"""Work on whole arrays, such as matrix products, which their own library does between kernels."""

import marshal
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from types import ModuleType
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.type import TensorType

from optrules.graph import Shape, Tensor
from optrules.graph.precision import settle, wide_literals
from optrules.pickling import Stored


@dataclass(frozen=True)
class ArrayFunction(Stored):
    """An Op's `array_function`, by which a fused step can do its work. `make_op` gives it back."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    make_op: Callable[..., Op]
    conditional: bool = False  # Whether the first input says when to call it, or pass on the next.

    def __call__(self, xp: ModuleType, *arrays: object) -> Any:
        if self.conditional:
            condition, *rest = arrays
            return self.function(xp, *rest, **dict(self.options)) if condition else rest[0]
        return self.function(xp, *arrays, **dict(self.options))

    def __str__(self) -> str:
        return self.function.__name__.strip("_")

    def __repr__(self) -> str:
        """It is the same in every process, and changes if a notebook defines it anew."""
        function = self.function
        code = zlib.crc32(marshal.dumps(function.__code__, 2))
        return f"{function.__module__}.{function.__qualname__}{self.options}@{code}"

    @property
    def can_be_pickled(self) -> bool:
        return "<" not in self.function.__qualname__


class OnArrays(Stored, OpFromGraph):
    """Plain graphs inline it."""

    array_function: ArrayFunction

    def __str__(self) -> str:
        return f"the array function {self.array_function}"


def with_arrays(
    function: Callable[..., object], *tensors: Tensor, shape: Shape | None = None, **options: object
) -> Tensor:
    """`function(xp, *tensors, **options)`, for work that kernels cannot do.

    A fused step calls it between kernels, on arrays, and `xp` is their library: NumPy, torch or
    CuPy. A plain graph calls it on symbolic tensors, with `pytensor.tensor`. So keep to what they
    share, such as `@`, `.T` and `xp.reshape`. The result has the first tensor's dtype, and its
    shape unless `shape` is given. Define the function at the top of a module, and do not write to
    its arguments.
    """
    settled = [settle(x) for x in tensors]
    called = ArrayFunction(function, tuple(options.items()), _symbolic_op)
    wanted = settled[0].type.shape if shape is None else shape
    return _symbolic_op(called, tuple(x.type for x in settled), wanted)(*settled)


@lru_cache(maxsize=256)
def _symbolic_op(called: ArrayFunction, types: tuple[TensorType, ...], shape: Shape) -> OnArrays:
    inputs = [each() for each in types]
    with wide_literals():
        result = pt.specify_shape(settle(called(pt, *inputs)).astype(types[0].dtype), shape)
    op = OnArrays(inputs, [result], inline=True)
    op.array_function = called
    return op


def product(*matrices: Tensor) -> Tensor:
    """The product of these matrices. A transposed one is not copied."""
    shape = matrices[0].type.shape[0], matrices[-1].type.shape[1]
    flipped = tuple(_is_transposed(x) for x in matrices)
    stored = [x.owner.inputs[0] if flip else x for x, flip in zip(matrices, flipped, strict=True)]
    return with_arrays(_matrix_product, *stored, shape=shape, flipped=flipped)


def _is_transposed(x: Tensor) -> bool:
    op = x.owner and x.owner.op
    return isinstance(op, DimShuffle) and tuple(op.new_order) == (1, 0) and op.input_ndim == 2


def _matrix_product(xp: ModuleType, *matrices: np.ndarray, flipped: tuple[bool, ...]) -> np.ndarray:
    factors = [x.T if flip else x for x, flip in zip(matrices, flipped, strict=True)]
    return reduce(xp.matmul, factors)
