"""Widens a dataflow, so that the work on one tensor is also done on others like it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optrules.graph import Shape
from optrules.plan.dataflow import REDUCTIONS, Buffer, Dataflow, Node, Place, Write

_JOINING = ("stack", "norm_root", "norm_unit")


def can_widen(flow: Dataflow, twins: Mapping[int, int], owners: set[int]) -> bool:
    """Whether tensors meet only in reductions over all of them.

    `twins` pairs each owner that will be copied with another of its kind. `owners` has them all.
    """
    stacks: set[int] = set()
    for position, node in enumerate(flow.nodes):
        found = [flow.nodes[arg].owner for arg in node.args]
        if stacks.intersection(node.args):
            if node.op == "cast" and node.shape == flow.nodes[node.args[0]].shape:
                stacks.add(position)
            elif node.op not in REDUCTIONS or node.shape:
                return False
        elif node.op in _JOINING and node.owner is None:
            one_from_each = len(set(found)) == len(found) and owners.issuperset(found)
            if not one_from_each or any((a in found) != (b in found) for a, b in twins.items()):
                return False
            if node.op == "stack":
                stacks.add(position)
        elif owners.intersection(found) - {node.owner}:
            return False
    return _are_alike(flow, twins) and all(
        w.value not in stacks and {flow.nodes[w.value].owner} & owners <= {w.owner}
        for w in flow.writes
    )


def _are_alike(flow: Dataflow, twins: Mapping[int, int]) -> bool:
    """A rule that counts its calls, say, gives like tensors different work."""
    paired, numbers, forms = {*twins, *twins.values()}, dict[object, int](), list[int]()
    for position, (op, args, dtype, shape, owner, detail) in enumerate(flow.nodes):
        form = op, dtype, len(shape), op != "read" and detail, *(forms[x] for x in args)
        forms.append(numbers.setdefault(form if owner in paired else position, len(numbers)))
    written = {x: [forms[w.value] for w in flow.writes if w.owner == x] for x in paired}
    return all(written[a] == written[b] for a, b in twins.items())


def widened(
    flow: Dataflow,
    copies: Mapping[Any, Sequence[int]],
    moved: Callable[[Place, int], Place],
    buffers: list[Buffer],
    shapes: Mapping[int, Shape],
) -> Dataflow:
    """`copies` has all the owners that each stands for, itself included.

    `moved(place, owner)` is where that owner has what its model has at `place`. It may add buffers.
    An owner in `shapes` has that shape wherever its model has any.
    """
    nodes: list[Node] = []
    new: list[dict[int | None, int]] = []  # For each old node, its copies by owner.

    def find(position: int, owner: int | None) -> int:
        found = new[position]
        return found[owner] if len(found) > 1 else next(iter(found.values()))

    def add(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    for op, args, dtype, shape, model, detail in flow.nodes:
        made: dict[int | None, int] = {}
        if model in copies:
            for owner in copies[model]:
                own = moved(detail, owner) if op == "read" else detail
                given = tuple(find(arg, owner) for arg in args)
                made[owner] = add(
                    Node(op, given, dtype, shape and shapes.get(owner, shape), owner, own)
                )
        else:
            if op in _JOINING and model is None:
                given = tuple(x for _, x in sorted(x for arg in args for x in new[arg].items()))
            else:
                given = tuple(find(arg, None) for arg in args)
            if op == "stack":
                shape = (len(given),)
            elif op == "cast" and shape == flow.nodes[args[0]].shape:
                shape = nodes[given[0]].shape
            made[model] = add(Node(op, given, dtype, shape, model, detail))
        new.append(made)

    writes = []
    for place, value, model in flow.writes:
        if model in copies:
            writes += [Write(moved(place, x), find(value, x), x) for x in copies[model]]
        else:
            writes.append(Write(place, find(value, None), model))
    required = tuple(x._replace(condition=find(x.condition, None)) for x in flow.requirements)
    return Dataflow(tuple(buffers), tuple(nodes), tuple(writes), required)
