"""The Op in compiled `soap` functions that release 1819164 pickled. Nothing builds it now."""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from pytensor.graph.basic import Apply

from optrules.graph import Tensor
from optrules.graph.portable import PortableOp

if TYPE_CHECKING:
    from jax import Array


class Eigenbasis(PortableOp):
    """The matrix's eigenvectors if `first`, or `basis` after a power iteration if `due`."""

    __props__ = ()

    def make_node(self, first: Tensor, due: Tensor, matrix: Tensor, basis: Tensor) -> Apply:
        return Apply(self, [first, due, matrix, basis], [basis.type()])

    def perform(
        self,
        node: Apply,
        inputs: Sequence[np.ndarray],
        output_storage: list[list[np.ndarray | None]],
    ) -> None:
        first, due, matrix, basis = inputs
        if (first or due) and np.isfinite(matrix).all():
            wide = matrix.astype("float64")
            basis = np.linalg.eigh(wide)[1][:, ::-1] if first else np.linalg.qr(wide @ basis)[0]
        output_storage[0][0] = np.array(basis, node.out.dtype, order="C")

    def in_jax(self, jax: ModuleType, *inputs: "Array") -> "Array":
        first, due, matrix, basis = inputs
        branches = [
            lambda: basis,
            lambda: jax.numpy.linalg.qr(matrix @ basis)[0],
            lambda: jax.numpy.linalg.eigh(matrix)[1][:, ::-1],
        ]
        return jax.lax.switch(2 * first + due, branches)
