"""Eigenvectors that are computed only on some calls, which Numba mode's `ifelse` cannot do."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch import basic as numba_dispatch

from optrules.graph import Tensor


class Eigenbasis(Op):
    """The symmetric matrix's eigenvectors if `first`, largest first. Or else, if `due`, `basis`
    after one power iteration. Or else `basis`."""

    __props__ = ()

    def make_node(self, first: Tensor, due: Tensor, matrix: Tensor, basis: Tensor) -> Apply:
        return Apply(self, [first, due, matrix, basis], [basis.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        first, due, matrix, basis = inputs
        output_storage[0][0] = _renewed(first, matrix, basis) if first or due else basis.copy()


def _renewed(first: Any, matrix: np.ndarray, basis: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrix).all():  # LAPACK would raise, on a step that a guard may skip.
        return basis.copy()
    wide = matrix.astype("float64")
    vectors = np.linalg.eigh(wide)[1][:, ::-1] if first else np.linalg.qr(wide @ basis)[0]
    return np.array(vectors, basis.dtype, order="C")


@numba_dispatch.register_funcify_and_cache_key(Eigenbasis)
def _numba_eigenbasis(op: Eigenbasis, node: Apply, **_: Any) -> tuple[Any, None]:
    kind = numba.types.Array(numba.from_dtype(np.dtype(node.outputs[0].dtype)), 2, "C")

    @numba.njit
    def eigenbasis(first: Any, due: Any, matrix: Any, basis: Any) -> Any:
        if not (first.item() or due.item()):
            return basis.copy()
        with numba.objmode(result=kind):
            result = _renewed(first, matrix, basis)
        return result

    return eigenbasis, None


@cache
def find_eigenvectors_in_jax() -> None:
    """Teach JAX mode about `Eigenbasis`. This imports JAX, so it waits until that mode is used."""
    import jax
    from pytensor.link.jax.dispatch import jax_funcify

    @jax_funcify.register(Eigenbasis)
    def funcify(op: Eigenbasis, **_: Any) -> Callable[..., Any]:
        linalg = jax.numpy.linalg
        branches = [
            lambda matrix, basis: basis,
            lambda matrix, basis: linalg.qr(matrix @ basis)[0],
            lambda matrix, basis: linalg.eigh(matrix)[1][:, ::-1],
        ]
        return lambda first, due, *x: jax.lax.switch(2 * first + due, branches, *x)
