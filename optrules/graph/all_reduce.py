"""A sum over the ranks of an MPI communicator, inside a compiled function."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.link.numba.dispatch import basic as numba_dispatch

from optrules.graph import Tensor


class AllReduce(Op):
    """Sums each vector over the ranks, on calls where the scalar `when` holds.

    One node takes all the vectors, so that every rank sends them in the same order.
    """

    def __init__(self, comm: Any, count: int, in_place: bool = False) -> None:
        self.comm, self.count, self.in_place = comm, count, in_place
        self.destroy_map = {i: [i + 1] for i in range(count)} if in_place else {}

    def __str__(self) -> str:
        return "a sum over ranks"

    def make_node(self, when: Tensor, *vectors: Tensor) -> Apply:
        return Apply(self, [when, *vectors], [x.type() for x in vectors])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        for storage, vector in zip(output_storage, inputs[1:], strict=True):
            storage[0] = vector if self.in_place else vector.copy()
            if inputs[0]:
                self.add_up(storage[0])

    def add_up(self, vector: np.ndarray) -> None:
        from mpi4py import MPI

        self.comm.Allreduce(MPI.IN_PLACE, vector)


@node_rewriter([AllReduce], inplace=True)
def _in_place(fgraph: Any, node: Apply) -> Any:
    op = node.op
    return not op.in_place and AllReduce(op.comm, op.count, True).make_node(*node.inputs).outputs


optdb.register("optrules_reduce_in_place", in2out(_in_place), "fast_run", "inplace", position=50.04)


@numba_dispatch.register_funcify_and_cache_key(AllReduce)
def _numba_all_reduce(op: AllReduce, **_: Any) -> tuple[Any, None]:
    in_place, key = op.in_place, id(op)
    _compiled[key] = op

    @numba.njit
    def one(when: Any, vector: Any) -> Any:
        result = vector if in_place else vector.copy()
        if when.item():
            with numba.objmode():
                _add_up(key, result)
        return result

    @numba.njit
    def two(when: Any, first: Any, second: Any) -> Any:
        return one(when, first), one(when, second)

    return (one, two)[op.count - 1], None  # There are only float32 and float64.


_compiled: dict[int, AllReduce] = {}  # Numba would pickle an Op that its code named directly.


def _add_up(key: int, vector: np.ndarray) -> None:
    _compiled[key].add_up(vector)


@cache
def reduce_in_jax() -> None:
    """Teach JAX mode about `AllReduce`. This imports JAX, so it waits until that mode is used."""
    import jax
    from jax.experimental import io_callback
    from pytensor.link.jax.dispatch import jax_funcify

    @jax_funcify.register(AllReduce)
    def funcify(op: AllReduce, **_: Any) -> Callable[..., Any]:
        def on_host(when: Any, *vectors: Any) -> list[np.ndarray]:
            copies = [np.array(x) for x in vectors]
            for x in copies if when else ():
                op.add_up(x)
            return copies

        def all_reduce(when: Any, *vectors: Any) -> Any:
            forms = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in vectors]
            results = io_callback(on_host, forms, when, *vectors, ordered=True)
            return results if op.count > 1 else results[0]

        return all_reduce
