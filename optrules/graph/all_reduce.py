"""A sum over the ranks of an MPI communicator, inside a compiled function."""

import copy
import time
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from pytensor.graph.basic import Apply
from pytensor.graph.op import OutputStorageType
from pytensor.link.numba.dispatch import basic as numba_dispatch

from optrules.graph import Tensor
from optrules.graph.portable import JaxArray, PortableOp

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

_SLICE_BYTES = 2**30  # Open MPI counts in 32 bits.


def slices(array: np.ndarray) -> list[np.ndarray]:
    """Flat views of a C-ordered array, each short enough for one MPI call."""
    flat, length = array.reshape(-1), _SLICE_BYTES // array.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


class AllReduce(PortableOp):
    """Sums each vector over the ranks, on calls where the scalar `when` holds.

    One node takes all the vectors, so that every rank sends them in the same order. `meet` is
    called first. `made_at` orders the nodes of one function alike on every rank.
    """

    meet: Callable[[], None] | None = None
    made_at = 0

    def __init__(self, comm: "Comm", count: int, meet: Callable[[], None]) -> None:
        self.comm, self.count, self.meet = comm, count, meet
        self.made_at, self.in_place = time.monotonic_ns(), False

    def __str__(self) -> str:
        return "a sum over ranks"

    def overwriting(self) -> "AllReduce":
        op = copy.copy(self)
        op.in_place, op.destroy_map = True, {i: [i + 1] for i in range(self.count)}
        return op

    def make_node(self, when: Tensor, *vectors: Tensor) -> Apply:
        return Apply(self, [when, *vectors], [x.type() for x in vectors])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: OutputStorageType) -> None:
        results = [x if self.in_place else x.copy() for x in inputs[1:]]
        if inputs[0]:
            self.add_up(results)
        for storage, result in zip(outputs, results, strict=True):
            storage[0] = result

    def in_jax(self, jax: ModuleType, when: JaxArray, *vectors: JaxArray) -> JaxArray:
        from jax.experimental import io_callback

        def on_host(when: JaxArray, *vectors: JaxArray) -> list[np.ndarray]:
            copies = [np.array(x) for x in vectors]
            if when:
                self.add_up(copies)
            return copies

        forms = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in vectors]
        results = io_callback(on_host, forms, when, *vectors, ordered=True)
        return results if self.count > 1 else results[0]

    def add_up(self, vectors: Sequence[np.ndarray]) -> None:
        from mpi4py import MPI

        if self.meet is not None:
            self.meet()
        for vector in vectors:
            for part in slices(vector):
                self.comm.Allreduce(MPI.IN_PLACE, part)


@numba_dispatch.register_funcify_and_cache_key(AllReduce)
def _numba_all_reduce(op: AllReduce, **_: object) -> tuple[Dispatcher, None]:
    in_place, key = op.in_place, id(op)
    _compiled[key] = op

    @numba.njit
    def one(when: np.ndarray, vector: np.ndarray) -> np.ndarray:
        result = vector if in_place else vector.copy()
        if when.item():
            with numba.objmode():
                _add_up(key, (result,))
        return result

    @numba.njit
    def two(
        when: np.ndarray, first: np.ndarray, second: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        results = (first, second) if in_place else (first.copy(), second.copy())
        if when.item():
            with numba.objmode():
                _add_up(key, results)
        return results

    return (one, two)[op.count - 1], None  # There are only float32 and float64.


# Numba would pickle an Op that its code named directly.
_compiled: WeakValueDictionary[int, AllReduce] = WeakValueDictionary()


def _add_up(key: int, vectors: Sequence[np.ndarray]) -> None:
    _compiled[key].add_up(vectors)
