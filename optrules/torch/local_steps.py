"""Changes a step that was traced for whole tensors into one for their `Local` stand-ins."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from optrules.arrays.array_step import ArrayStep
from optrules.calling.rules import Rule
from optrules.plan.sharding import of_blocks, sharded
from optrules.stacks.parameters import Arguments, Parameter
from optrules.stacks.stack import resolve
from optrules.state.slots import Cell
from optrules.state.store import Store
from optrules.torch.dtensors import AllGather, LocalShard
from optrules.torch.local_tensors import Local, SparseRows
from optrules.tracing.tracer import trace
from optrules.wrappers.sparse_rows import sparse_rows


def for_shards(
    step: ArrayStep, buffers: Mapping[Cell, int], locals_: Mapping[Parameter, Local], apart: bool
) -> ArrayStep:
    """It also gives the store's slots the shapes of this rank's parts."""
    cut = {p: x for p, x in locals_.items() if isinstance(x, LocalShard) and x.shard}
    shards = {p: x.shard for p, x in cut.items() if x.shard}
    if not shards:
        return step
    of_buffers = {
        step.indices[x]: shard
        for p, shard in shards.items()
        for x in (p.variable, step.arguments.grads[p.position])
        if x in step.indices
    }
    for slot in step.store.slots.values():
        if slot.param in shards and slot.start.shape == slot.param.shape:
            cell, shard = slot.cell, shards[slot.param]
            is_cut_alike = cell.start.shape == slot.start.shape
            of_buffers[buffers[cell]] = (
                shard if is_cut_alike else of_blocks(slot.start.shape, shard)
            )
            slot.start = shard.sliced(np, slot.start)
            cell.start = cell.codec.first(slot.start)
    by_position = {p.position: x for p, x in shards.items()}
    exchange = AllGather.among(list(cut.values()))
    return replace(step, flow=sharded(step.flow, of_buffers, by_position, exchange, apart))


def for_rows(step: ArrayStep, locals_: Mapping[Parameter, Local]) -> ArrayStep:
    """Each value that has a table's rows gets as many as its copies have."""
    tables = {p.position: (p, x) for p, x in locals_.items() if isinstance(x, SparseRows)}
    if not tables:
        return step

    def resized(shape: tuple[int, ...], owner: int | None) -> tuple[int, ...]:
        if owner not in tables:
            return shape
        table, rows = tables[owner]
        has_rows = len(shape) >= 1 and shape[0] == table.shape[0]
        return (rows.param.shape[0], *shape[1:]) if has_rows else shape

    nodes = []
    for node in step.flow.nodes:
        shape = resized(node.shape, node.owner)
        detail = node.detail._replace(shape=shape) if node.op == "read" else node.detail
        nodes.append(node._replace(shape=shape, detail=detail))
    writes = [
        x._replace(place=x.place._replace(shape=resized(x.place.shape, x.owner)))
        for x in step.flow.writes
    ]
    return replace(step, flow=replace(step.flow, nodes=tuple(nodes), writes=tuple(writes)))


def require_row_by_row(rule: Rule[...], params: list[Parameter], table: Parameter) -> None:
    """Refuse a stack that is wrong on only some of the table's rows, as `sparse_rows` does."""
    on_rows = sparse_rows(rule, {table.variable: pt.lvector()})
    stack = resolve(on_rows, params, [p for p in params if p is not table])
    try:
        trace(
            stack, Arguments(params, [p.variable.type() for p in params], pt.dscalar()), Store(None)
        )
    except ValueError as error:
        raise ValueError(
            f"{table.label} has a sparse gradient, so it steps as under sparse_rows. {error}"
        ) from None
