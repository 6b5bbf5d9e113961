"""Rewrites that make an in-place step the last thing in its function that can raise."""

from collections import OrderedDict, defaultdict

from pytensor.graph.basic import Apply
from pytensor.graph.features import Feature
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors

from optrules.fusion.op import FusedStep
from optrules.pickling import Stored
from optrules.plan.variants import joined


def merge_steps(fgraph: FunctionGraph, steps: list[Apply]) -> None:
    """Make one step of those of several rules, so that all their checks come before any write."""
    if len(steps) < 2:
        return
    earlier = {x.owner for x in ancestors(x for node in steps for x in node.inputs)}
    last = [node for node in steps if node not in earlier]
    written = [node.inputs[i] for node in last for i in node.op.flow.written]
    if len(last) < 2 or len(set(written)) < len(written):
        return
    inputs = list(dict.fromkeys(x for node in last for x in node.inputs))
    numbers = {x: i for i, x in enumerate(inputs)}
    flow = joined([(node.op.flow, [numbers[x] for x in node.inputs]) for node in last])
    if flow is None:
        return
    outputs = dict(zip(flow.written, FusedStep(flow).make_node(*inputs).outputs, strict=True))
    pairs = [
        (old, outputs[numbers[node.inputs[i]]])
        for node in last
        for i, old in zip(node.op.flow.written, node.outputs, strict=True)
    ]
    fgraph.replace_all(pairs, reason="optrules_merge")


class StepsLast(Stored, Feature):
    """Has the function work out its other outputs first, wherever they do not need the step."""

    def orderings(self, fgraph: FunctionGraph, ordered: bool = True) -> dict[Apply, list[Apply]]:
        steps = [x for x in fgraph.apply_nodes if isinstance(x.op, FusedStep) and x.op.in_place]
        followers = defaultdict(list)
        for node, needed in fgraph.destroy_handler.orderings(fgraph).items():
            for earlier in needed:
                followers[earlier].append(node)
        later, pending = set(steps), list(steps)
        while pending:
            node = pending.pop()
            clients = [client for x in node.outputs for client, _ in fgraph.clients[x]]
            fresh = {*clients, *followers[node]} - later
            later |= fresh
            pending += fresh
        first = [x.owner for x in fgraph.outputs if x.owner and x.owner not in later]
        return OrderedDict((step, list(dict.fromkeys(first))) for step in steps)
