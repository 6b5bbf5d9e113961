"""Builds the fused Ops for a step, leaving what kernels cannot express between them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

import pytensor.tensor as pt

from optrules.fusion.base import DataflowOp
from optrules.graph import Tensor
from optrules.plan.dataflow import postorder
from optrules.plan.lifting import Calls, Region, arguments, expressible, lift, why_not_expressible


def fuse(
    writes: Sequence[tuple[Region, Tensor]], regions: Mapping[Tensor, Region], op: type[DataflowOp]
) -> dict[Tensor, Tensor]:
    """The new value of each variable that `writes` names, from Ops of the class `op`.

    `regions` holds the tensors that the step starts from. The graph behind them is not touched.
    """
    known = dict(regions)
    replaced: dict[Tensor, Tensor] = {}
    for ordinary, handed_over in _phases([value for _, value in writes], regions, op.calls):
        for value in ordinary:
            inputs = [replaced.get(x, x) for x in value.owner.inputs]
            if value not in replaced and inputs != value.owner.inputs:
                clone = value.owner.clone_with_new_inputs(inputs)
                replaced.update(zip(value.owner.outputs, clone.outputs, strict=True))
        if handed_over:
            fresh = [
                Region(pt.empty(x.type.shape, x.dtype), x.type.shape, owner=len(known) + i)
                for i, x in enumerate(handed_over)
            ]
            results = _step(list(zip(fresh, handed_over, strict=True)), known, replaced, op)
            for region, value in zip(fresh, handed_over, strict=True):
                replaced[value] = results[region.variable]
                known[value] = region._replace(variable=replaced[value])
    # A scatter into a large table must not then be copied whole.
    direct = {
        region.variable: replaced.get(value, value)
        for region, value in writes
        if region.offset is None
        and value not in known
        and value.owner
        and not expressible(value, op.calls)
    }
    rest = [(region, value) for region, value in writes if region.variable not in direct]
    return direct | (_step(rest, known, replaced, op) if rest else {})


def left_out(
    parts: Sequence[tuple[str, Tensor]], regions: Mapping[Tensor, Region], calls: Calls = ()
) -> Iterator[tuple[str, str]]:
    """Each node that kernels cannot express: the first of the named parts to use it, and why."""
    seen = set(regions)

    def inputs(value: Tensor) -> list[Tensor]:
        if value in seen or value.owner is None:
            return []
        return arguments(value) if expressible(value) else value.owner.inputs

    for part, result in parts:
        for value in postorder([result], inputs):
            if value not in seen and value.owner and (reason := why_not_expressible(value, calls)):
                yield part, reason
            seen.add(value)


def _step(
    writes: Sequence[tuple[Region, Tensor]],
    regions: Mapping[Tensor, Region],
    replaced: Mapping[Tensor, Tensor],
    op: type[DataflowOp],
) -> dict[Tensor, Tensor]:
    flow, variables = lift(writes, regions, op.calls)
    node = op(flow).make_node(*(replaced.get(x, x) for x in variables))
    return dict(zip((variables[i] for i in flow.written), node.outputs, strict=True))


def _phases(
    results: list[Tensor], regions: Mapping[Tensor, Region], calls: Calls
) -> list[tuple[list[Tensor], list[Tensor]]]:
    """For each phase, its ordinary nodes, and the fused values that the next phase's nodes need."""

    fusable = cache(partial(expressible, calls=calls))

    def inputs(value: Tensor) -> list[Tensor]:
        if value in regions or value.owner is None:
            return []
        return arguments(value) if fusable(value) else list(value.owner.inputs)

    phase: dict[Tensor, int] = {}
    heavy: set[Tensor] = set()  # Work on tensors, and what kernels compute from it.
    ordinary: dict[int, list[Tensor]] = defaultdict(list)
    handed_over: dict[int, dict[Tensor, None]] = defaultdict(dict)
    for value in postorder(results, inputs):
        args = inputs(value)
        phase[value] = max((phase[x] for x in args), default=0)
        if not args:
            continue
        if fusable(value) and any(x in heavy or _is_many(x) for x in [value, *args]):
            heavy.add(value)
            continue
        for x in args:
            if x in heavy:
                handed_over[phase[x]][x] = None
                phase[value] = max(phase[value], phase[x] + 1)
        ordinary[phase[value]].append(value)
    return [(ordinary[i], list(handed_over[i])) for i in range(max(phase.values()) + 1)]


def _is_many(value: Tensor) -> bool:
    return None in value.type.shape or math.prod(value.type.shape) != 1
