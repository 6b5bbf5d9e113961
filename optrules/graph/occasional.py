"""Costly work that is done only on some calls. Numba mode's `ifelse` would do it on all."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch import basic as numba_dispatch

from optrules.graph import Tensor
from optrules.graph.array_functions import ArrayFunction
from optrules.graph.portable import PortableOp
from optrules.graph.precision import settle


def only_when(
    condition: Tensor, function: Callable[..., Any], value: Tensor, *others: Tensor
) -> Tensor:
    """`function(xp, value, *others)` on calls where the scalar `condition` holds, or else `value`.

    The function gets arrays, and `xp` is their library: NumPy, `jax.numpy`, torch or CuPy. It
    returns an array of `value`'s shape. Define it at the top of a module, so that compiled
    functions can be pickled.
    """
    return Occasional(function)(*map(settle, (condition, value, *others)))


class Occasional(PortableOp):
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

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        condition, value, *others = inputs
        output_storage[0][0] = _applied(self.function, value, others) if condition else value.copy()

    def in_jax(self, jax: Any, condition: Any, value: Any, *others: Any) -> Any:
        def applied() -> Any:
            return self.function(jax.numpy, value, *others).astype(value.dtype)

        return jax.lax.cond(condition, applied, lambda: value)


def _occasional_op(called: ArrayFunction, *_: Any) -> Occasional:
    return Occasional(called.function)


def _applied(function: Callable[..., Any], value: np.ndarray, others: Any) -> np.ndarray:
    return np.array(function(np, value, *others), value.dtype, order="C")


@numba_dispatch.register_funcify_and_cache_key(Occasional)
def _numba_occasional(op: Occasional, node: Apply, **_: Any) -> tuple[Any, None]:
    function, output = op.function, node.outputs[0]
    kind = numba.types.Array(numba.from_dtype(np.dtype(output.dtype)), output.ndim, "C")

    @numba.njit
    def occasional(condition: Any, value: Any, *others: Any) -> Any:
        if not condition.item():
            return value.copy()
        with numba.objmode(result=kind):
            result = _applied(function, value, others)
        return result

    return occasional, None
