"""The PyTensor Op that updates all tensors at once on the CPU."""

import copy
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.op import ComputeMapType, Op, OutputStorageType, StorageMapType
from pytensor.link.c.op import COp
from pytensor.link.c.type import Generic
from pytensor.link.numba.dispatch import basic as numba_dispatch

from optrules.cpu import numba_entry, python_entry
from optrules.cpu.allocator import gradient_bytes, keep_between_steps
from optrules.cpu.program import Program, program_for
from optrules.fusion.base import DataflowOp
from optrules.graph.array_functions import OnArrays
from optrules.graph.occasional import Occasional


class FusedStep(DataflowOp, COp):
    """Overwrites the inputs listed in `in_place`, and works on copies of the others."""

    params_type = Generic()
    calls = (OnArrays, Occasional)

    in_place: frozenset[int] = frozenset()

    def overwriting(self, inputs: Iterable[int]) -> "FusedStep":
        op = copy.copy(self)
        op.in_place = self.in_place.union(inputs)
        op.destroy_map = {out: [i] for out, i in enumerate(self.flow.written) if i in op.in_place}
        return op

    def __str__(self) -> str:
        return f"FusedStep{{{len(self.in_place)} of {len(self.flow.written)} in place}}"

    def _key(self) -> tuple[str, frozenset[int]]:
        return self._digest, self.in_place

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: OutputStorageType) -> None:
        results = python_entry.run_step(program_of(node), self.in_place, inputs)
        for storage, result in zip(outputs, results, strict=True):
            storage[0] = result

    def make_thunk(
        self,
        node: Apply,
        storage_map: StorageMapType,
        compute_map: ComputeMapType | None,
        *_: object,
        **__: object,
    ) -> Callable[[], None]:
        """PyTensor's C thunks have code for each input, and g++ takes minutes for hundreds."""
        inputs, outputs = ([storage_map[x] for x in each] for each in (node.inputs, node.outputs))
        flags = [compute_map[x] for x in node.outputs] if compute_map else []
        thunk = python_entry.thunk(program_of(node), self.in_place, inputs, outputs, flags)
        vars(thunk).update(inputs=inputs, outputs=outputs, lazy=False)
        return thunk

    def get_params(self, node: Apply) -> int:
        """The address of a Python function, for the linker that makes a graph into one C function.

        It stays out of the source, which is cached on disk.
        """
        if node not in _functions:
            _functions[node] = python_entry.function(program_of(node), self.in_place)
        return id(_functions[node])

    def c_code(
        self, node: Apply, name: str, inputs: list[str], outputs: list[str], sub: dict[str, str]
    ) -> str:
        taken = (
            f"Py_XDECREF({x}); {x} = (PyArrayObject*)PySequence_GetItem(results, {i});"
            for i, x in enumerate(outputs)
        )
        return f"""{{
            PyObject* step = (PyObject*)PyLong_AsVoidPtr({sub["params"]});
            PyObject* results = PyObject_CallFunctionObjArgs(step, {", ".join(inputs)}, NULL);
            if (!results) {sub["fail"]}
            {" ".join(taken)}
            Py_DECREF(results);
        }}"""

    def c_code_cache_version(self) -> tuple[int, ...]:
        return (3,)  # Raise it with any change to `c_code`.


# Compiled code holds only a program's address, so the node holds the program.
_programs: WeakKeyDictionary[Apply, Program] = WeakKeyDictionary()
_functions: WeakKeyDictionary[Apply, Callable[..., list[np.ndarray]]] = WeakKeyDictionary()
_in_inner_graphs: set[Program] = set()


def program_of(node: Apply) -> Program:
    if node not in _programs:
        _programs[node] = program_for(node.op.flow)
        keep_between_steps(gradient_bytes(node.op.flow) + _programs[node].scratch_size)
    return _programs[node]


@numba_dispatch.register_funcify_and_cache_key(FusedStep)
def _numba_step(
    op: FusedStep, node: Apply, storage_map: StorageMapType | None = None, **_: object
) -> tuple[object, str]:
    if node.outputs[0] not in (storage_map or ()):  # The body of a Scan outlives its nodes.
        _in_inner_graphs.add(program_of(node))
    return numba_entry.step_function(op.flow, program_of(node), op.in_place)


@cache
def skip_numba_wrapper() -> None:
    """Spare `FusedStep` the function that PyTensor puts around each Op to cache it separately.

    The step has nothing of its own to cache, and a wrapper with two arguments per tensor adds half
    to the compile time. PyTensor has no hook for this. Every other Op goes its usual way, and so
    does this one if the function to patch has gone.
    """
    with_wrapper: Any = getattr(numba_dispatch, "numba_funcify_ensure_cache", None)

    @wraps(with_wrapper)
    def funcify(op: Op, *args: object, **kwargs: object) -> tuple[object, str | None]:
        return (_numba_step if isinstance(op, FusedStep) else with_wrapper)(op, *args, **kwargs)

    if with_wrapper is not None:
        numba_dispatch.numba_funcify_ensure_cache = funcify
