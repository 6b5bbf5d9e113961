"""Costly work that is done only on some calls. Numba mode's `ifelse` would do it on all."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from optrules.graph import Tensor
from optrules.graph.array_functions import ArrayFunction
from optrules.graph.portable import JaxArray, NumPyOp
from optrules.graph.precision import settle


def only_when(
    condition: Tensor, function: Callable[..., object], value: Tensor, *others: Tensor
) -> Tensor:
    """`function(xp, value, *others)` on calls where the scalar `condition` holds, or else `value`.

    The function gets arrays, and `xp` is their library: NumPy, `jax.numpy`, torch or CuPy. It
    returns an array of `value`'s shape. Define it at the top of a module, so that compiled
    functions can be pickled.
    """
    return Occasional(function)(*map(settle, (condition, value, *others)))


class Occasional(NumPyOp):
    __props__ = ("function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @property
    def array_function(self) -> ArrayFunction:
        return ArrayFunction(self.function, (), _occasional_op, conditional=True)

    def __str__(self) -> str:
        return f"the array function {self.array_function}"

    def make_node(self, condition: Tensor, value: Tensor, *others: Tensor) -> Apply:
        return Apply(self, [condition, value, *others], [value.type()])

    def in_numpy(self, condition: np.ndarray, value: np.ndarray, *others: np.ndarray) -> np.ndarray:
        result = self.function(np, value, *others) if condition else value
        return np.array(result, value.dtype, order="C")

    def in_jax(
        self, jax: ModuleType, condition: JaxArray, value: JaxArray, *others: JaxArray
    ) -> JaxArray:
        def applied() -> JaxArray:
            return self.function(jax.numpy, value, *others).astype(value.dtype)

        return jax.lax.cond(condition, applied, lambda: value)


def _occasional_op(called: ArrayFunction, *_: object) -> Occasional:
    return Occasional(called.function)
