"""Rewrites arrays of 8-bit blocks as places that a loop reads and writes as float32.

The back end decodes and encodes those as it goes, so they cost no pass of their own.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from optrules.plan.dataflow import Builder, Dataflow, Node, Place, Write, rebuilt


class Encoder(NamedTuple):
    """The scalar nodes with which a place is encoded. Unless `when` holds, it keeps `old`'s bytes.

    `otherwise` is the opposite of `when`. `old` and `new` are the places of the bytes.
    """

    step: int
    salt: int
    when: int
    otherwise: int
    old: Place
    new: Place


def with_blocks_as_floats(flow: Dataflow) -> tuple[Dataflow, set[Place], dict[Place, Encoder]]:
    """Also returns the places that are decoded, and those that are encoded."""
    build, decoded, encoded = Builder(), set[Place](), dict[Place, Encoder]()
    if not any(node.op in ("from_blocks", "to_blocks") for node in flow.nodes):
        return flow, decoded, encoded

    def read(held: int, like: Node) -> int:
        decoded.add(place := build.nodes[held].detail._replace(dtype="float32", shape=like.shape))
        return build.read(place, like.owner)

    def visit(node: Node) -> int:
        if node.op != "from_blocks":
            return build.add(node)
        # A call or a reshape takes a read's memory as it is, but has a cast stored first.
        return build.derive("cast", [read(node.args[0], node)], node.dtype, node.shape)

    def as_floats(write: Write) -> Write:
        node, conditions, kept = build.nodes[write.value], [], None
        while node.op == "switch" and node.dtype == "int8":
            conditions.append(node.args[0])
            node, kept = build.nodes[node.args[1]], node.args[2]
        if node.op != "to_blocks":
            return write
        value, count, salt = node.args
        like, old = build.nodes[value], write.place if kept is None else build.nodes[kept].detail
        when = reduce(
            partial(build.elementwise, "and_", "bool"), conditions, build.constant(1, "bool")
        )
        place = write.place._replace(dtype="float32", shape=like.shape)
        otherwise = build.elementwise("invert", "bool", when)
        encoded[place] = Encoder(count, salt, when, otherwise, old, write.place)
        if kept is not None and old == write.place:  # So that the conditions can become a gate.
            for condition in reversed(conditions):
                value = build.elementwise(
                    "switch",
                    "float32",
                    condition,
                    value,
                    read(kept, like._replace(owner=write.owner)),
                )
        return Write(place, value, write.owner)

    flow = rebuilt(flow, build, visit)
    writes = tuple(map(as_floats, flow.writes))
    return replace(flow, nodes=tuple(build.nodes), writes=writes), decoded, encoded
