"""Gathers a traced step into the dict that `pytensor.function` takes."""

import zlib
from collections import OrderedDict

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType

from optrules.defining.definition import Configured
from optrules.fusion.base import DataflowOp
from optrules.fusion.fuse import fuse
from optrules.graph import Tensor
from optrules.graph.precision import as_update
from optrules.plan.dataflow import postorder
from optrules.records.entries import Entry, InGenerator, InVariable
from optrules.records.record import Record, record_of, shared_entries
from optrules.stacks.parameters import Arguments, Parameter
from optrules.stacks.stack import Stack
from optrules.state.store import Store
from optrules.tracing.sampling import sampled
from optrules.tracing.tracer import Traced, trace

Updates = OrderedDict[Tensor, Tensor]


def build_updates(
    rule: Configured, stack: Stack, arguments: Arguments, op: type[DataflowOp] | None
) -> Updates:
    """`op` is the class of Op that runs a dataflow, or None for a plain graph."""
    updates = OrderedDict((p.variable, p.variable) for p in stack.trained)
    if op and (short := sampled(stack, arguments, op.alignment, op.calls)):
        written = [short.variables[i] for i in short.flow.written]
        outputs = op(short.flow).make_node(*short.variables).outputs
        updates.update(zip(written, outputs, strict=True))
        _recorded(rule, stack, arguments, short.store, [])
        return updates

    store = Store(op.alignment if op else None)
    traced = trace(stack, arguments, store)
    if op:
        values = fuse(traced.writes, traced.regions, op)
    else:
        values = {region.variable: value for region, value in traced.writes}
    for variable in dict.fromkeys(region.variable for region, _ in traced.writes):
        updates[variable] = as_update(variable, values[variable])
    updates.update(traced.other_updates)
    for late in reversed(traced.passes):
        updates.update(late.connect(updates, traced, op))
    record = _recorded(rule, stack, arguments, store, _other_entries(traced, arguments.params))
    for late in traced.passes:
        late.start(traced, rule, record)
    return updates


def _recorded(
    rule: Configured, stack: Stack, arguments: Arguments, store: Store, others: list[Entry]
) -> Record:
    """Give the state its first values, and the record by which it can be found."""
    store.fill()
    record = record_of(rule, stack, shared_entries(arguments.params, store) + others)
    record.attach(store.cells[0].region.variable)
    return record


def _other_entries(traced: Traced, params: list[Parameter]) -> list[Entry]:
    """State with no slot, by position: a foreign rule's, and generators that a rule draws on."""

    def inputs(x: Tensor) -> list[Tensor]:
        return x.owner.inputs if x.owner and x not in traced.regions else []

    results = [*(value for _, value in traced.writes), *traced.other_updates.values()]
    shared = [x for x in postorder(results, inputs) if isinstance(x, SharedVariable)]
    generators = [x for x in shared if isinstance(x.type, RandomType)]
    found: list[Entry] = [InGenerator(f"random.{i}", None, x) for i, x in enumerate(generators)]
    # Nothing says whose state is whose, so it fits only the same parameters in the same order.
    order = zlib.crc32("\n".join(p.label for p in params).encode())
    for i, x in enumerate(x for x in traced.other_updates if isinstance(x.type, DenseTensorType)):
        start = np.asarray(x.get_value(borrow=True))
        kept = start.copy() if start.any() else np.zeros((), x.dtype)
        found.append(InVariable(f"foreign-{order:08x}.{i}", None, x.dtype, start.shape, kept, x))
    return found
