"""A rule's whole step as one dataflow, for use outside a PyTensor function."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Constant

from optrules.core.arguments import Arguments, Parameter
from optrules.core.presets import as_rule
from optrules.core.rules import Rule
from optrules.core.stack import Stack, resolve, walk
from optrules.core.state import Store
from optrules.core.tracing import Traced, trace
from optrules.fusion.fuse import left_out
from optrules.graph import Tensor
from optrules.plan.dataflow import Buffer, Dataflow
from optrules.plan.lifting import lift

ALIGNMENT = 4  # Elements. Each tensor's state can then be read 16 bytes at a time.


@dataclass
class Standalone:
    """`indices` gives the buffer of `flow` for each variable that the step reads.

    `tensors` are the parameters and then the gradients. The loss is the sum of `losses`, so that
    it can arrive in any one of them. `learning_rate` took the place of a rate given as a number.
    """

    flow: Dataflow
    indices: dict[Tensor, int]
    tensors: list[Tensor]
    losses: dict[str, Tensor]
    learning_rate: Tensor | None
    store: Store
    stack: Stack

    def buffer(self, variable: Tensor) -> Buffer:
        return self.flow.buffers[self.indices[variable]]

    @cached_property
    def host_inputs(self) -> list[Tensor]:
        """The variables that are not parameters, gradients, state or constants."""
        known = {*self.tensors, *(slot.region.variable for slot in self.store.slots.values())}
        return [x for x in self.indices if x not in known and not isinstance(x, Constant)]


def printable(rule: Any) -> Rule[Any]:
    """Refuse what is not an optrules rule all the way down."""
    rule = as_rule(getattr(rule, "_on_gpu", rule))
    for base in (layer for layer in walk(rule) if not isinstance(layer, Rule)):
        base = getattr(base, "rule", base)  # Options given in a call wrap a foreign rule.
        raise TypeError(
            f"{getattr(base, '__name__', repr(base))} is not an optrules rule, so it cannot be "
            "printed as CUDA. Use a built-in rule, or write it with @optrules.rule."
        )
    return rule


def standalone(rule: Rule[Any], params: list[Parameter]) -> Standalone:
    base, learning_rate = rule._layers[-1], None
    rate = base._options.get("learning_rate")
    if type(rate) in (int, float) and base._definition.kinds["learning_rate"].numeric:
        learning_rate = pytensor.shared(float(rate), "learning_rate")
        rule = rule(learning_rate=learning_rate)
    grads = [pt.tensor(dtype=p.variable.dtype, shape=p.shape) for p in params]
    losses = {"host": pt.dscalar(), "float32": pt.fscalar(), "float64": pt.dscalar()}
    store, stack = Store(ALIGNMENT), resolve(rule, params)
    step = trace(stack, Arguments(params, grads, pt.add(*losses.values())), store)
    if step.exchanges:
        raise ValueError("A sum over ranks cannot be printed as CUDA. Use gpu.fused, in JAX mode.")
    # With no PyTensor function around them, the kernels also compute options such as `2 * rate`.
    step.regions = {x: r for x, r in step.regions.items() if r.variable.owner is None}
    _refuse_unprintable(step)
    flow, variables = lift(step.writes, step.regions)
    indices = {x: index for index, x in enumerate(variables)}
    tensors = [*(p.variable for p in params), *grads]
    return Standalone(flow, indices, tensors, losses, learning_rate, store, stack)


def _refuse_unprintable(step: Traced) -> None:
    if first := next(left_out(step.parts, step.regions), None):
        part, reason = first
        raise ValueError(
            f"{part} cannot be printed as CUDA: {reason}. gpu.fused leaves such work to JAX."
        )
