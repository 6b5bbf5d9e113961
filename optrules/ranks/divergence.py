"""Refuses a stack in which one rank's own batch would decide what all must do alike."""

from typing import TYPE_CHECKING

from optrules.defining.definition import Configured
from optrules.graph import Tensor
from optrules.graph.checks import Check
from optrules.plan.dataflow import postorder
from optrules.ranks.agreement import Ranks
from optrules.stacks.stack import Layer, chain, own_layers, walk

if TYPE_CHECKING:
    from optrules.tracing.tracer import Traced


def require_together(
    traced: "Traced", rule: Configured, ranks: Ranks, summing: list[Layer]
) -> None:
    """`summing` has the layer of each sum over ranks. `ranks` learns which state may differ."""
    layer, own = summing[0], _own_values(traced)
    fault = _declared_fault(rule, summing, ranks.identical)
    if fault := fault or _traced_fault(traced, own, layer, ranks.identical):
        raise ValueError(f"{layer.definition.name} cannot keep the ranks together: {fault}.")
    written = dict.fromkeys(region.variable for region, _ in traced.writes)
    state = {cell.region.variable for cell in traced.store.cells}
    ranks.trained = [x for x in written if x not in state]
    slots = traced.store.slots.values()
    ranks.own_slots = {x.name for x in slots if x.cell.new in own}
    holders = {x.rpartition(".")[0] for x in ranks.own_slots} if ranks.identical else {layer.scope}
    ranks.cycle_slots = {f"{scope}.count" for scope in holders}  # As `count_to` names them.


def _declared_fault(rule: Configured, summing: list[Layer], identical: bool) -> str | None:
    layer, layers = summing[0], own_layers(rule)
    if len(set(summing)) > 1 or layer.rule not in chain(rule):
        return "use one wrapper that sums over ranks, once, and outside any partition"
    for i, other in enumerate(layers):
        definition, outside = other.definition, i < layers.index(layer.rule)
        if definition.one_process:
            return f"{definition.name} would take a snapshot of only this rank's data"
        if (outside or identical) and (definition.searches or definition.tables(other.options)):
            return f"{definition.name} would use only this rank's batch. Put it inside local_sgd"
        if identical and not outside and definition.runs_first:
            return f"{definition.name} would use only this rank's batch. Put it outside"
    return None


def _traced_fault(traced: "Traced", own: set[Tensor], layer: Layer, identical: bool) -> str | None:
    inside = list(walk(layer.rule.inner))
    for handed in traced.handovers:
        is_inside = any(handed.layer.rule is x for x in inside)
        if identical:
            watched = handed.conditions + handed.steps + (handed.gradients if is_inside else [])
        else:  # Only a condition from outside can keep one rank from the sum.
            watched = [] if is_inside else handed.conditions
        if own.intersection(watched):
            name = handed.layer.definition.name
            if is_inside:
                return f"{name} would use only this rank's batch. Put it outside"
            return f"{name} would decide on each rank alone. Put it inside"
    return None


def _own_values(traced: "Traced") -> set[Tensor]:
    """All that depends on this rank's batch, at this step or through state from an earlier one."""

    def inputs(x: Tensor) -> list[Tensor]:
        # A check passes on nothing but the fact that it held.
        ends = x in traced.regions or x.owner is None or isinstance(x.owner.op, Check)
        return [] if ends else x.owner.inputs

    roots = [x for each in traced.handovers for values in each[1:] for x in values]
    order = list(postorder(roots + [cell.new for cell in traced.store.cells], inputs))
    own = set(traced.from_batch)
    while True:
        for x in order:
            if not own.isdisjoint(inputs(x)):
                own.add(x)
        remembered = {cell.old for cell in traced.store.cells if cell.new in own}
        if remembered <= own:
            return own
        own |= remembered
