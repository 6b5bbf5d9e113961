"""Finds the loops that change nothing on some calls, so that a back end can skip them."""

from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce

from optrules.graph import Shape
from optrules.plan.dataflow import Builder, Dataflow, Write

# For the writes of one owner and shape, the boolean scalar without which none is made.
Gates = dict[tuple[int | None, Shape], int]


def without_gates(flow: Dataflow) -> tuple[Dataflow, Gates]:
    """Take a condition out of the writes of a tensor if they all keep their old values without it.

    Writes that never change anything are dropped.
    """
    build, gates, writes = Builder(flow.nodes), Gates(), []
    loops: dict[tuple[int | None, Shape], list[Write]] = defaultdict(list)
    for write in flow.writes:
        if flow.nodes[write.value].detail != write.place:
            loops[write.owner, write.place.shape].append(write)
    for (owner, shape), group in loops.items():
        choices = [_choices(flow, write) if shape else [] for write in group]
        shared = set.intersection(*({x for each, _ in found for x in each} for found in choices))
        if shared:
            gates[owner, shape] = reduce(partial(build.elementwise, "and_", "bool"), sorted(shared))
        for write, found in zip(group, choices, strict=True):
            for conditions, value in found:
                if not conditions <= shared:
                    break
                write = write._replace(value=value)
            writes.append(write)
    return replace(flow, nodes=tuple(build.nodes), writes=tuple(writes)), gates


def _choices(flow: Dataflow, write: Write) -> list[tuple[set[int], int]]:
    """For each `switch(scalar, value, old value)`, from the outermost: its conditions and value."""
    found, node = [], flow.nodes[write.value]
    while node.op == "switch":
        condition, value, otherwise = node.args
        is_whole = flow.nodes[value].shape == node.shape and not flow.nodes[condition].shape
        if not is_whole or flow.nodes[otherwise].detail != write.place:
            break
        found.append((_factors(flow, condition), value))
        node = flow.nodes[value]
    return found


def _factors(flow: Dataflow, condition: int) -> set[int]:
    op, args, *_ = flow.nodes[condition]
    return {x for arg in args for x in _factors(flow, arg)} if op == "and_" else {condition}
