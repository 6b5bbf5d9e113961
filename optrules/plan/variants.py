"""The same step in other forms: with no errors, out of place, in other dtypes, or joined."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optrules.plan.dataflow import Buffer, Builder, Dataflow, Node, Place, Write, postorder, rebuilt

FAULT = Buffer("int32", (), "the fault")


def with_fault(flow: Dataflow) -> Dataflow:
    """Swap the requirements for one more buffer, which numbers from 1 the first to fail.

    While that buffer is not 0, the step leaves every buffer as it is.
    """
    if not flow.requirements:
        return flow
    build, place = Builder(flow.nodes), Place(len(flow.buffers), 0, FAULT.dtype, ())
    fault, none = build.read(place, None), build.constant(0, FAULT.dtype)
    for number, requirement in enumerate(flow.requirements, 1):
        settled = build.elementwise("neq", "bool", fault, none)
        keep = build.elementwise("or_", "bool", settled, requirement.condition)
        fault = build.elementwise(
            "switch", FAULT.dtype, keep, fault, build.constant(number, FAULT.dtype)
        )
    proceed = build.elementwise("eq", "bool", fault, none)
    writes = [Write(place, fault, None)]
    for target, value, owner in flow.writes:
        value = build.elementwise("switch", target.dtype, proceed, value, build.read(target, owner))
        writes.append(Write(target, value, owner))
    return Dataflow((*flow.buffers, FAULT), tuple(build.nodes), tuple(writes), ())


def out_of_place(flow: Dataflow) -> Dataflow:
    """Send the writes to new buffers, which follow the others in the order of `flow.written`."""
    targets = {old: new for new, old in enumerate(flow.written, len(flow.buffers))}
    return replace(
        flow,
        buffers=(*flow.buffers, *(flow.buffers[old] for old in targets)),
        writes=tuple(
            w._replace(place=w.place._replace(buffer=targets[w.place.buffer])) for w in flow.writes
        ),
    )


def stored_as(flow: Dataflow, dtypes: Sequence[str]) -> Dataflow:
    """Hold the buffers in other dtypes, and compute in the same ones as before."""
    build = Builder()

    def moved(place: Place) -> Place:
        dtype = dtypes[place.buffer]
        index = place.offset // np.dtype(place.dtype).itemsize
        return place._replace(dtype=dtype, offset=index * np.dtype(dtype).itemsize)

    def visit(node: Node) -> int:
        if node.op != "read":
            return build.add(node)
        return build.cast(build.read(moved(node.detail), node.owner), node.dtype)

    flow = rebuilt(flow, build, visit)
    writes = tuple(
        Write(moved(place), build.cast(value, dtypes[place.buffer]), owner)
        for place, value, owner in flow.writes
    )
    buffers = tuple(b._replace(dtype=x) for b, x in zip(flow.buffers, dtypes, strict=True))
    return Dataflow(buffers, tuple(build.nodes), writes, flow.requirements)


def unpacked(flow: Dataflow, places: Sequence[Place]) -> Dataflow:
    """Give each of these places a buffer of its own. They follow the others, in that order."""
    own = {x: Place(i, 0, x.dtype, x.shape) for i, x in enumerate(places, len(flow.buffers))}
    return Dataflow(
        (*flow.buffers, *(Buffer(x.dtype, x.shape, flow.buffers[x.buffer].label) for x in places)),
        tuple(
            x._replace(detail=own.get(x.detail, x.detail)) if x.op == "read" else x
            for x in flow.nodes
        ),
        tuple(x._replace(place=own.get(x.place, x.place)) for x in flow.writes),
        flow.requirements,
    )


def only_writing(flow: Dataflow, writes: Sequence[Write]) -> tuple[Dataflow, list[int]]:
    """What these writes need, and the old numbers of its buffers."""
    needed = list(postorder([x.value for x in writes], lambda x: flow.nodes[x].args))
    nodes, buffers = {old: new for new, old in enumerate(needed)}, dict[int, int]()

    def moved(place: Place) -> Place:
        return place._replace(buffer=buffers.setdefault(place.buffer, len(buffers)))

    def renumbered(node: Node) -> Node:
        detail = moved(node.detail) if node.op == "read" else node.detail
        return node._replace(args=tuple(nodes[x] for x in node.args), detail=detail)

    kept = tuple(renumbered(flow.nodes[x]) for x in needed)
    written = tuple(Write(moved(x.place), nodes[x.value], x.owner) for x in writes)
    return Dataflow(tuple(flow.buffers[x] for x in buffers), kept, written, ()), list(buffers)


def in_16_bits(flow: Dataflow, formats: Mapping[int, str], counts: Mapping[Any, Place]) -> Dataflow:
    """Hold these float32 buffers as "bfloat16" or "float16".

    `counts` has the place of each owner's step count, from which the rounding draws its noise.
    """
    build = Builder()

    def visit(node: Node) -> int:
        if node.op != "read" or node.detail.buffer not in formats:
            return build.add(node)
        bits = build.read(node.detail._replace(dtype="int16"), node.owner)
        return build.elementwise(f"from_{formats[node.detail.buffer]}", "float32", bits)

    def rounded(value: int, old: int, count: int, form: str) -> int:
        op, args, *_ = build.nodes[value]
        if op == "switch" and build.nodes[args[2]][:2] == (f"from_{form}", (old,)):
            # It stays outermost, so that it can become a gate.
            return build.elementwise(op, "int16", args[0], rounded(args[1], old, count, form), old)
        return build.elementwise(f"to_{form}", "int16", value, count, build.constant(0, "int32"))

    flow, writes = rebuilt(flow, build, visit), []
    for place, value, owner in flow.writes:
        if place.buffer in formats:
            place = place._replace(dtype="int16")
            count = build.cast(build.read(counts[owner], owner), "int32")
            value = rounded(value, build.read(place, owner), count, formats[place.buffer])
        writes.append(Write(place, value, owner))
    buffers = [b._replace(dtype="int16") if i in formats else b for i, b in enumerate(flow.buffers)]
    return Dataflow(tuple(buffers), tuple(build.nodes), tuple(writes), flow.requirements)


def joined(parts: Sequence[tuple[Dataflow, Sequence[int]]]) -> Dataflow | None:
    """Several steps as one. Each comes with its buffers' numbers among those of them all.

    It is None if they expect different shapes of one buffer.
    """
    buffers: dict[int, Buffer] = {}
    for flow, numbers in parts:
        for number, buffer in zip(numbers, flow.buffers, strict=True):
            if buffers.setdefault(number, buffer).shape != buffer.shape:
                return None
    build, owners = Builder(), dict[tuple[int, int], int]()
    flows = [_renumbered(*part, build, owners, i) for i, part in enumerate(parts)]
    return Dataflow(
        tuple(buffers[number] for number in sorted(buffers)),
        tuple(build.nodes),
        tuple(write for flow in flows for write in flow.writes),
        tuple(requirement for flow in flows for requirement in flow.requirements),
    )


def _renumbered(
    flow: Dataflow,
    numbers: Sequence[int],
    build: Builder,
    owners: dict[tuple[int, int], int],
    part: int,
) -> Dataflow:
    def place(old: Place) -> Place:
        return old._replace(buffer=numbers[old.buffer])

    def owner(old: int | None) -> int | None:
        return None if old is None else owners.setdefault((part, old), len(owners))

    def visit(node: Node) -> int:
        detail = place(node.detail) if node.op == "read" else node.detail
        return build.add(node._replace(owner=owner(node.owner), detail=detail))

    flow = rebuilt(flow, build, visit)
    writes = tuple(Write(place(w.place), w.value, owner(w.owner)) for w in flow.writes)
    return replace(flow, writes=writes)
