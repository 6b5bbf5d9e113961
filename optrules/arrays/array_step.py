"""A rule's whole step as one dataflow, for use outside a PyTensor function."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pytensor.tensor as pt
from pytensor.graph.basic import Constant

from optrules.calling.rules import Rule
from optrules.defining.presets import as_rule
from optrules.fusion.fuse import left_out
from optrules.graph import Tensor
from optrules.graph.array_functions import OnArrays
from optrules.graph.noise import Normal
from optrules.graph.occasional import Occasional
from optrules.plan.dataflow import Buffer, Dataflow, Place, squeezed
from optrules.plan.lifting import lift
from optrules.plan.variants import in_16_bits
from optrules.stacks.parameters import Arguments, Parameter
from optrules.stacks.stack import Stack, walk
from optrules.state.slots import Cell
from optrules.state.store import Store
from optrules.tracing.sampling import Sampled, sampled
from optrules.tracing.tracer import Traced, trace

ALIGNMENT = 4  # Elements. Each tensor's state can then be read 16 bytes at a time.
_CALLS = (OnArrays, Occasional, Normal)


@dataclass
class ArrayStep:
    """`indices` gives the buffer of `flow` for each variable that the step reads.

    The loss is the sum of `losses`, so that it can arrive in any one of them.
    """

    flow: Dataflow
    indices: dict[Tensor, int]
    arguments: Arguments
    losses: dict[str, Tensor]
    store: Store
    stack: Stack

    def buffer(self, variable: Tensor) -> Buffer:
        return self.flow.buffers[self.indices[variable]]

    def place(self, cell: Cell) -> Place:
        start, buffer = cell.start, self.indices[cell.region.variable]
        offset = (cell.region.offset or 0) * start.itemsize
        return Place(buffer, offset, start.dtype.name, squeezed(start.shape))

    def variant(self, formats: Mapping[int, str]) -> Dataflow:
        """The dataflow with these buffers in 16 bits."""
        if not formats:
            return self.flow
        counts = {p.position: self.place(slot.cell) for p, slot in self.store.counts.items()}
        return in_16_bits(self.flow, formats, counts)

    @cached_property
    def host_inputs(self) -> list[Tensor]:
        """The variables that are not parameters, gradients, state or constants."""
        known = {*self.arguments.grads, *(p.variable for p in self.arguments.params)}
        known |= {cell.region.variable for cell in self.store.cells}
        return [x for x in self.indices if x not in known and not isinstance(x, Constant)]


def printable(given: object) -> Rule[...]:
    """Refuse what is not an optrules rule all the way down."""
    rule = as_rule(getattr(given, "rule_on_gpu", given))
    for base in (layer for layer in walk(rule) if not isinstance(layer, Rule)):
        base = getattr(base, "rule", base)  # Options given in a call wrap a foreign rule.
        raise TypeError(
            f"{getattr(base, '__name__', repr(base))} is not an optrules rule, so it cannot be "
            "printed as kernels. Use a built-in rule, or write it with @optrules.rule."
        )
    return rule


def array_step(stack: Stack, params: list[Parameter]) -> ArrayStep:
    kinds = {(p.variable.dtype, p.shape) for p in params}
    types = {kind: pt.TensorType(*kind) for kind in kinds}
    grads = [types[p.variable.dtype, p.shape]() for p in params]
    losses = {"host": pt.dscalar(), "float32": pt.fscalar(), "float64": pt.dscalar()}
    present = pt.tensor("present", dtype="bool", shape=(len(params),))
    arguments = Arguments(params, grads, pt.add(*losses.values()), present)
    step = sampled(stack, arguments, ALIGNMENT, _CALLS, _traced) or _whole(stack, arguments)
    indices = {x: index for index, x in enumerate(step.variables)}
    return ArrayStep(step.flow, indices, arguments, losses, step.store, stack)


def _whole(stack: Stack, arguments: Arguments) -> Sampled:
    store = Store(ALIGNMENT)
    step = _traced(stack, arguments, store)
    return Sampled(*lift(step.writes, step.regions, _CALLS), store)


def _traced(
    stack: Stack, arguments: Arguments, store: Store, kind: type[Tensor] = Tensor
) -> Traced:
    step = trace(stack, arguments, store, kind)
    if step.passes:
        raise ValueError(
            "A sum over ranks cannot be printed as kernels. Average the gradients before the step, "
            "or call the rule for a PyTensor function."
        )
    # With no PyTensor function around them, the kernels also compute options such as `2 * rate`.
    step.regions = {x: r for x, r in step.regions.items() if r.variable.owner is None}
    for part, reason in left_out(step.parts, step.regions, _CALLS):
        raise ValueError(
            f"{part} cannot be printed as kernels: {reason}. Only a PyTensor function can run it."
        )
    return step
