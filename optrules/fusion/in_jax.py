"""What JAX mode needs to run optrules' Ops. Importing this imports JAX."""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.features import Feature
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op, OutputStorageType, StorageMapType
from pytensor.link.jax.dispatch import jax_funcify

from optrules.graph import Tensor
from optrules.graph.checks import Check
from optrules.graph.portable import PortableOp
from optrules.pickling import Stored
from optrules.plan.dataflow import Dataflow

SMALL_NODES = 400
_HAS_BUFFER_CALLBACK = find_spec("jax.experimental.buffer_callback") is not None
if _HAS_BUFFER_CALLBACK:
    import_module("optrules.fusion.jax_step")


class NeedsJax(Stored, Feature):
    """Unpickling a function runs no rewrites, so this is what imports the module again."""


def runs_natively(flow: Dataflow) -> bool:
    """XLA compiles a small step at once, and runs it in less time than a callback takes."""
    elements = sum(math.prod(flow.buffers[i].shape) for i in flow.written)
    is_small = len(flow.nodes) < SMALL_NODES and elements < 2**19
    return _HAS_BUFFER_CALLBACK and jax.default_backend() == "cpu" and not is_small


class RaiseOnHost(Stored, Op):
    """Passes on one of a function's updates, and raises outside XLA unless the condition holds.

    On CUDA, an error inside XLA comes late, when the shared variables already hold failed arrays.
    """

    __props__ = ("checks",)

    def __init__(self, checks: tuple[Check, ...]) -> None:
        self.checks = checks

    def make_node(self, value: Tensor, *conditions: Tensor) -> Apply:
        return Apply(self, [value, *conditions], [value.type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: OutputStorageType) -> None:
        raise NotImplementedError("This Op is only for JAX mode.")


class _CheckedStorage(list[object]):
    """Stands for the cell in which JAX mode puts a result, before it updates shared variables."""

    def __init__(self, cell: list[object], checks: tuple[Check, ...]) -> None:
        super().__init__([None])
        self._cell, self._checks = cell, checks

    def __setitem__(self, index: Any, result: Any) -> None:
        value, *conditions = result
        for check, condition in zip(self._checks, conditions, strict=True):
            if not condition:
                raise _also_jax_error(check.exc_type)(check.msg)
        self._cell[index] = value


@jax_funcify.register(RaiseOnHost)
def _raise_on_host(
    op: RaiseOnHost, node: Apply, storage_map: StorageMapType, **_: object
) -> Callable[..., object]:
    storage_map[node.out] = _CheckedStorage(storage_map[node.out], op.checks)
    return _named(lambda *values: values)


@cache
def _also_jax_error(error: type[Exception]) -> type[Exception]:
    """Programs catch either of the two."""
    return type(error.__name__, (jax.errors.JaxRuntimeError, error), {})


def raise_on_host(fgraph: FunctionGraph) -> None:
    """Move the graph's checks onto one of its updates. It must be the last rewrite."""
    nodes = [node for node in fgraph.toposort() if isinstance(node.op, Check)]
    if not nodes or not fgraph.update_mapping:
        return
    position = min(fgraph.update_mapping)
    op = RaiseOnHost(tuple(node.op for node in nodes))
    checked = op(fgraph.outputs[position], *(node.inputs[1] for node in nodes))
    fgraph.change_node_input(*fgraph.get_output_client(position), checked, reason="optrules")
    for node in nodes:
        fgraph.replace(node.outputs[0], node.inputs[0], reason="optrules")


@jax_funcify.register(Check)
@jax_funcify.register(PortableOp)
def _jax_portable(op: Check | PortableOp, **_: object) -> Callable[..., object]:
    return _named(partial(op.in_jax, jax))


def _named(function: Callable[..., object]) -> Callable[..., object]:
    function.__name__ = "optrules"  # PyTensor names its generated variables after it.
    return function
