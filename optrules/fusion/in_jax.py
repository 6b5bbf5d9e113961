"""What JAX mode needs to run optrules' Ops. Importing this imports JAX."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
from pytensor.graph.basic import Apply
from pytensor.graph.features import Feature
from pytensor.graph.op import Op
from pytensor.link.jax.dispatch import jax_funcify

from optrules.graph import Tensor
from optrules.graph.all_reduce import AllReduce
from optrules.graph.checks import Check
from optrules.graph.noise import Normal
from optrules.graph.occasional import Occasional


class NeedsJax(Feature):
    """Unpickling a function runs no rewrites, so this is what imports the module again."""


class RaiseOnHost(Op):
    """Passes on one of a function's updates, and raises outside XLA unless the condition holds.

    On CUDA, an error inside XLA comes late, when the shared variables already hold failed arrays.
    """

    __props__ = ("checks",)

    def __init__(self, checks: tuple[Check, ...]) -> None:
        self.checks = checks

    def make_node(self, value: Tensor, *conditions: Tensor) -> Apply:
        return Apply(self, [value, *conditions], [value.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        raise NotImplementedError("This Op is only for JAX mode.")

    def in_jax(self, jax: Any, value: Any, *conditions: Any) -> Any:
        return _Pending(self.checks, value, conditions)


@jax.tree_util.register_pytree_node_class
class _Pending:
    """`jax.jit` rebuilds its results on the host after each call, which is when this can raise."""

    def __init__(self, checks: tuple[Check, ...], value: Any, conditions: Any) -> None:
        self.checks, self.leaves = checks, (value, *conditions)

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.leaves, self.checks

    @classmethod
    def tree_unflatten(cls, checks: tuple[Check, ...], leaves: Any) -> Any:
        value, *conditions = leaves
        if not all(isinstance(x, jax.Array) for x in leaves):  # JAX is only moving the tree about.
            return cls(checks, value, conditions)
        for check, condition in zip(checks, conditions, strict=True):
            if isinstance(condition, jax.core.Tracer):
                check.in_jax(jax, value, condition)
            elif not condition:
                raise _also_jax_error(check.exc_type)(check.msg)
        return value


@cache
def _also_jax_error(error: type[Exception]) -> type[Exception]:
    """Programs catch either of the two."""
    return type(error.__name__, (error, jax.errors.JaxRuntimeError), {})


def raise_on_host(fgraph: Any) -> None:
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


def register(op_class: type) -> None:
    jax_funcify.register(op_class, lambda op, **_: _named(partial(op.in_jax, jax)))


def _named(function: Any) -> Any:
    function.__name__ = "optrules"  # PyTensor names its generated variables after it.
    return function


for each in (AllReduce, Check, Normal, Occasional, RaiseOnHost):
    register(each)
