"""Gathers a traced step into the dict that `pytensor.function` takes."""

from collections import OrderedDict
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.tensor.shape import SpecifyShape

from optrules.core.arguments import Arguments
from optrules.core.entries import label
from optrules.core.state import Store
from optrules.core.tracing import trace
from optrules.fusion.fuse import fuse
from optrules.graph import Tensor

Updates = OrderedDict[Tensor, Tensor]


def build_updates(rule: Any, arguments: Arguments, op: Any) -> Updates:
    """`op` is the class of Op that runs a dataflow, or None for a plain graph."""
    store = Store(op.alignment if op else None)
    step = trace(rule, arguments, store)
    store.fill()
    if op:
        values = fuse(step.writes, step.regions, op)
    else:
        values = {region.variable: value for region, value in step.writes}
    updates = OrderedDict((p.variable, p.variable) for p in arguments.params)
    for variable in dict.fromkeys(region.variable for region, _ in step.writes):
        updates[variable] = as_update(variable, values[variable])
    label(store)
    updates.update(step.foreign_state)
    return updates


def as_update(variable: Tensor, value: Tensor) -> Tensor:
    """PyTensor refuses an update that is known to have length 1 where its variable is not."""
    if value.type.broadcastable == variable.type.broadcastable:
        return value
    # No Op forgets a static shape, so build a harmless node by hand with the looser type.
    node = SpecifyShape().make_node(value, *value.type.shape)
    return Apply(node.op, node.inputs, [variable.type()]).outputs[0]
