"""The base of Ops that every mode can run, without this package importing JAX."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op, OutputStorageType
from pytensor.link.numba.dispatch import basic as numba_dispatch

from optrules.pickling import Stored

if TYPE_CHECKING:
    import jax

JaxArray: TypeAlias = "jax.Array"


class PortableOp(Stored, Op):
    in_jax: Callable[..., JaxArray]  # Takes the `jax` module and the inputs.


class NumPyOp(PortableOp):
    """Every mode but JAX calls `in_numpy` for its one output."""

    in_numpy: Callable[..., np.ndarray]  # Takes the inputs, and returns a new C-ordered array.

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: OutputStorageType) -> None:
        outputs[0][0] = self.in_numpy(*inputs)


@numba_dispatch.register_funcify_and_cache_key(NumPyOp)
def _through_python(op: NumPyOp, node: Apply, **_: object) -> tuple[Dispatcher, None]:
    """A Numba function that calls `op.in_numpy`. PyTensor's own fallback would warn."""
    kind = numba.types.Array(numba.from_dtype(np.dtype(node.out.dtype)), node.out.ndim, "C")

    @numba.njit
    def in_python(*arrays: np.ndarray) -> np.ndarray:
        with numba.objmode(result=kind):
            result = op.in_numpy(*arrays)
        return result

    return in_python, None
