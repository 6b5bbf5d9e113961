"""Refuses a stack in which one rank's own batch would decide what all must do alike."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from optrules.core.definition import Configured
from optrules.core.stack import Layer, chain, walk
from optrules.core.state import Slot
from optrules.graph import Tensor
from optrules.graph.checks import Check
from optrules.plan.dataflow import postorder


class Handed(NamedTuple):
    """What a layer gave its neighbours: a condition, a gradient or loss, or a step or rate."""

    layer: Layer
    conditions: list[Tensor]
    gradients: list[Tensor]
    steps: list[Tensor]


def require_together(traced: Any, rule: Any, slots: Iterable[Slot]) -> None:
    """`traced` has one or more sums over ranks. Its `Ranks` learn which state may still differ."""
    layer, ranks, slots = traced.exchanges[0].layer, traced.exchanges[0].ranks, list(slots)
    own = _own_values(traced, slots)
    if fault := _declared_fault(traced, rule, layer) or _traced_fault(traced, own, layer):
        raise ValueError(f"{layer.rule._definition.name} cannot keep the ranks together: {fault}.")
    written = dict.fromkeys(region.variable for region, _ in traced.writes)
    state = {slot.region.variable for slot in slots}
    ranks.trained = [x for x in written if x not in state]
    ranks.own_slots = {slot.name for slot in slots if slot.new in own}
    holders = {x.rpartition(".")[0] for x in ranks.own_slots} if ranks.identical else {layer.scope}
    ranks.cycle_slots = {f"{scope}.count" for scope in holders}  # As `count_to` names them.


def _declared_fault(traced: Any, rule: Any, layer: Layer) -> str | None:
    if any(x.layer is not layer for x in traced.exchanges) or layer.rule not in chain(rule):
        return "use one wrapper that sums over ranks, once, and outside any partition"
    identical = traced.exchanges[0].ranks.identical
    layers = [x for x in walk(rule) if isinstance(x, Configured)]
    for i, other in enumerate(layers):
        definition, outside = other._definition, i < layers.index(layer.rule)
        if definition.one_process:
            return f"{definition.name} would take a snapshot of only this rank's data"
        if (outside or identical) and (definition.searches or definition.tables(other._options)):
            return f"{definition.name} would use only this rank's batch. Put it inside local_sgd"
        if identical and not outside and definition.runs_first:
            return f"{definition.name} would use only this rank's batch. Put it outside"
    return None


def _traced_fault(traced: Any, own: set[Tensor], layer: Layer) -> str | None:
    identical, inside = traced.exchanges[0].ranks.identical, list(walk(layer.rule._inner))
    for handed in traced.handed:
        is_inside = any(handed.layer.rule is x for x in inside)
        if identical:
            watched = handed.conditions + handed.steps + (handed.gradients if is_inside else [])
        else:  # Only a condition from outside can keep one rank from the sum.
            watched = [] if is_inside else handed.conditions
        if own.intersection(watched):
            name = handed.layer.rule._definition.name
            if is_inside:
                return f"{name} would use only this rank's batch. Put it outside"
            return f"{name} would decide on each rank alone. Put it inside"
    return None


def _own_values(traced: Any, slots: list[Slot]) -> set[Tensor]:
    """All that depends on this rank's batch, at this step or through state from an earlier one."""

    def inputs(x: Tensor) -> list[Tensor]:
        # A check passes on nothing but the fact that it held.
        ends = x in traced.regions or x.owner is None or isinstance(x.owner.op, Check)
        return [] if ends else x.owner.inputs

    roots = [x for each in traced.handed for values in each[1:] for x in values]
    order = list(postorder(roots + [slot.new for slot in slots], inputs))
    own = set(traced.from_batch)
    while True:
        for x in order:
            if not own.isdisjoint(inputs(x)):
                own.add(x)
        remembered = {slot.old for slot in slots if slot.new in own}
        if remembered <= own:
            return own
        own |= remembered
