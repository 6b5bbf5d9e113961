"""Turns a dataflow back into a plain PyTensor graph, for modes that compile their own kernels."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor.elemwise import Elemwise

from optrules.graph import Shape, Tensor
from optrules.graph.bfloat16 import FromBfloat16, ToBfloat16
from optrules.graph.blocks import FromBlocks, ToBlocks
from optrules.graph.checks import checked
from optrules.graph.norms import norm_op
from optrules.plan.dataflow import REDUCTIONS, Dataflow, Node, Place
from optrules.plan.lifting import Region

_CONVERSIONS = {op.name: op for op in (FromBfloat16(), ToBfloat16(), ToBlocks())}


def replay(flow: Dataflow, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The new values of the buffers in `flow.written`."""
    values = replayed_nodes(flow, inputs)
    parts = defaultdict(list)
    for write in sorted(flow.writes):
        parts[write.place.buffer].append(values[write.value])
    results = [_joined(parts[index], flow.buffers[index].shape) for index in flow.written]
    for condition, error, message in flow.requirements:
        results[0] = checked(results[0], values[condition], error, message)
    return results


def replayed_step(
    flow: Dataflow, inputs: Sequence[Tensor]
) -> tuple[list[tuple[Region, Tensor]], dict[Tensor, Region]]:
    """The writes and regions that were lifted, to lift them again in another way."""

    def region(place: Place, owner: int | None) -> Region:
        _, shape, label = flow.buffers[place.buffer]
        if math.prod(shape) == math.prod(place.shape):
            return Region(inputs[place.buffer], shape, owner, label)
        offset = place.offset // np.dtype(place.dtype).itemsize
        return Region(inputs[place.buffer], place.shape, owner, label, offset, shape)

    values = replayed_nodes(flow, inputs)
    reads = [(x, node) for x, node in zip(values, flow.nodes, strict=True) if node.op == "read"]
    writes = [(region(place, owner), values[value]) for place, value, owner in flow.writes]
    for condition, error, message in flow.requirements:
        writes[0] = writes[0][0], checked(writes[0][1], values[condition], error, message)
    return writes, {x: region(node.detail, node.owner) for x, node in reads}


def replayed_nodes(flow: Dataflow, inputs: Sequence[Tensor]) -> list[Tensor]:
    buffers = [pt.specify_shape(x, b.shape) for x, b in zip(inputs, flow.buffers, strict=True)]
    values: list[Tensor] = []
    for node in flow.nodes:
        values.append(_value(node, [values[arg] for arg in node.args], buffers))
    return values


def _value(node: Node, args: list[Tensor], buffers: list[Tensor]) -> Tensor:
    if node.op == "read":
        return _read(buffers[node.detail.buffer], node.detail)
    if node.op == "constant":
        return pt.constant(np.frombuffer(node.detail, node.dtype).reshape(()))
    if node.op == "reshape":
        return args[0].reshape(node.shape)
    if node.op == "call":
        called, (*shapes, shape) = node.detail
        args = [_reshaped(x, each) for x, each in zip(args, shapes, strict=True)]
        op = called.make_op(called, tuple(x.type for x in args), shape)
        return _reshaped(op(*args), node.shape)
    if node.op == FromBlocks.name:
        return FromBlocks(node.shape)(*args)
    if node.op in _CONVERSIONS:
        return _CONVERSIONS[node.op](*args)
    if node.op == "stack":
        return pt.stack(args)
    if node.op == "cast":
        value = args[0].astype(node.dtype)
        return value if value.type.shape == node.shape else pt.broadcast_to(value, node.shape)
    if node.op in REDUCTIONS:
        axes = [i for i, n in enumerate(node.shape) if n == 1] if node.shape else None
        return getattr(pt, node.op)(args[0], axis=axes, keepdims=bool(node.shape))
    if node.op in ("norm_root", "norm_unit"):
        return norm_op(tuple(x.type for x in args), node.detail)(*args)[node.op == "norm_unit"]
    return Elemwise(getattr(ps, node.op))(*args).astype(node.dtype)


def _read(buffer: Tensor, place: Place) -> Tensor:
    size = int(np.prod(place.shape))
    if np.prod(buffer.type.shape) != size:
        start = place.offset // np.dtype(place.dtype).itemsize
        buffer = buffer[start : start + size]
    return _reshaped(buffer, place.shape)


def _joined(parts: list[Tensor], shape: Shape) -> Tensor:
    whole = parts[0] if len(parts) == 1 else pt.concatenate([x.ravel() for x in parts])
    return _reshaped(whole, shape)


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.type.shape == shape else x.reshape(shape)
