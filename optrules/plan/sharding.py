"""Turns the step of whole tensors into that of one rank's shards.

Work on elements stays local. A reduction across a sharded axis, and any work that needs a whole
tensor, waits for an exchange. All that is ready at one depth goes into the same exchange, and the
depths come from the whole step, so every rank makes the same ones in the same order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from optrules.graph import Shape
from optrules.graph.array_functions import ArrayFunction
from optrules.graph.blocks import size_of_blocks
from optrules.plan.dataflow import REDUCTIONS, Builder, Dataflow, Node, Place, Write
from optrules.plan.one_pass_norms import with_norms_as_sums

_NEED_WHOLE_TENSORS = ("reshape", "call")


class Shard(NamedTuple):
    """This rank has `length` entries from `start`, of the `total` along `axis`.

    The axis counts from the end, as broadcasting does.
    """

    axis: int
    start: int
    length: int
    total: int

    def of(self, shape: Shape) -> Shape:
        axis = len(shape) + self.axis
        return (*shape[:axis], self.length, *shape[axis + 1 :])

    def sliced(self, xp: ModuleType, array: np.ndarray) -> np.ndarray:
        index = [slice(None)] * array.ndim
        index[self.axis] = slice(self.start, self.start + self.length)
        return array[tuple(index)]

    def cuts(self, shape: Shape) -> bool:
        return len(shape) >= -self.axis and shape[self.axis] == self.total


# Takes `xp`, the arrays and `how`, which has a reduction or a `Shard` for each. It returns the
# results' bytes, end to end, each padded to a multiple of 8.
Exchanger = Callable[..., object]


def sharded(
    flow: Dataflow,
    of_buffers: Mapping[int, Shard],
    of_owners: Mapping[int, Shard],
    exchange: Exchanger,
    apart: bool,
) -> Dataflow:
    """`of_buffers` says how those buffers are cut, and `of_owners` how each parameter is.

    Parameters that are to step `apart`, one at a time, each get exchanges of their own.
    """
    return _Sharder(with_norms_as_sums(flow), of_buffers, of_owners, exchange).result(apart)


class _Sharder:
    def __init__(
        self,
        flow: Dataflow,
        of_buffers: Mapping[int, Shard],
        of_owners: Mapping[int, Shard],
        exchange: Exchanger,
    ) -> None:
        self._flow, self._of_buffers, self._of_owners = flow, of_buffers, of_owners
        self._exchange, self._build = exchange, Builder()
        self._shards: list[Shard | None] = []  # How each old node is cut.
        self._depths: list[int] = []  # The exchanges that come before it can be used.
        self._sent: dict[int, dict[int, Shard | str]] = defaultdict(dict)  # By depth.
        self._own: dict[int, int] = {}  # The new node for an old one, as it is cut.
        self._whole: dict[int, int] = {}  # That for all of it, once it has been exchanged.
        self._cut = cache(self._cut_from_whole)

    def result(self, apart: bool) -> Dataflow:
        flow, by_depth = self._flow, defaultdict(list)
        for position, node in enumerate(flow.nodes):
            by_depth[self._survey(position, node)].append(position)
        for place, value, _ in flow.writes:
            self._depth_as(value, self._of_buffers.get(place.buffer))
        for depth in range(max(self._depths) + 1):
            for position in by_depth[depth]:
                self._own[position] = self._local(position)
            batches: dict[int | None, dict[int, Shard | str]] = defaultdict(dict)
            for position, how in self._sent[depth].items():
                batches[flow.nodes[position].owner if apart else None][position] = how
            for batch in batches.values():
                self._make_exchange(batch)
        writes = [
            Write(self._place(place), self._as(value, self._of_buffers.get(place.buffer)), owner)
            for place, value, owner in flow.writes
        ]
        required = [x._replace(condition=self._as(x.condition, None)) for x in flow.requirements]
        buffers = list(flow.buffers)
        for number, shard in self._of_buffers.items():
            buffers[number] = buffers[number]._replace(shape=shard.of(buffers[number].shape))
        return Dataflow(tuple(buffers), tuple(self._build.nodes), tuple(writes), tuple(required))

    def _survey(self, position: int, node: Node) -> int:
        """Note how a node is cut and what it waits for. Returns the depth of its work."""
        wanted = self._wanted(node)
        depth = max((self._depth_as(x, wanted) for x in node.args), default=0)
        shard, is_partial = wanted, False
        if node.op == "read":
            shard = self._of_buffers.get(node.detail.buffer)
        elif node.op == "from_blocks":
            shard = wanted and self._of_owners[node.owner or 0]
        elif node.op == "to_blocks" and wanted:
            shard = of_blocks(self._flow.nodes[node.args[0]].shape, wanted)
        elif node.op in REDUCTIONS and wanted and not wanted.cuts(node.shape):
            shard, is_partial = None, True
            self._sent[depth][position] = node.op
        self._shards.append(shard)
        self._depths.append(depth + is_partial)
        return depth

    def _wanted(self, node: Node) -> Shard | None:
        """How a node takes its arguments."""
        if node.op == "to_blocks":
            return self._of_owners.get(-1 if node.owner is None else node.owner)
        found = (self._shards[x] for x in node.args)
        return None if node.op in _NEED_WHOLE_TENSORS else next(filter(None, found), None)

    def _depth_as(self, position: int, wanted: Shard | None) -> int:
        shard, depth = self._shards[position], self._depths[position]
        if shard in (None, wanted):
            return depth
        self._sent[depth][position] = shard
        return depth + 1

    def _local(self, position: int) -> int:
        node, shard = self._flow.nodes[position], self._shards[position]
        args = tuple(self._as(x, self._wanted(node)) for x in node.args)
        shape = shard.of(node.shape) if shard else node.shape
        if node.op in REDUCTIONS:
            return self._build.reduce(node.op, args[0], shape)
        detail = self._place(node.detail) if node.op == "read" else node.detail
        return self._build.add(node._replace(args=args, shape=shape, detail=detail))

    def _as(self, position: int, wanted: Shard | None) -> int:
        if wanted and self._shards[position] == wanted:
            return self._own[position]
        if wanted and wanted.cuts(self._flow.nodes[position].shape):
            return self._cut(position, wanted)
        return self._whole.get(position, self._own[position])

    def _cut_from_whole(self, position: int, shard: Shard) -> int:
        node, build = self._flow.nodes[position], self._build
        shape = shard.of(node.shape)
        is_stored = node.op in ("read", "stack", "from_blocks", *_NEED_WHOLE_TENSORS, *REDUCTIONS)
        if not is_stored and not self._shards[position]:  # Then it need never be made whole.
            args = tuple(self._as(x, shard) for x in node.args)
            return build.add(node._replace(args=args, shape=shape))
        function = ArrayFunction(shard.sliced, (), _no_op)
        detail = function, (node.shape, shape)
        return build.add(
            Node("call", (self._as(position, None),), node.dtype, shape, node.owner, detail)
        )

    def _make_exchange(self, sent: Mapping[int, Shard | str]) -> None:
        build, nodes = self._build, self._flow.nodes
        scalars, items = defaultdict(list), []
        for position, how in sent.items():
            if nodes[position].shape:
                items.append((self._own[position], how, [position]))
            else:
                scalars[how].append(position)
        for how, positions in scalars.items():
            items.append(
                (build.stack([self._own[x] for x in positions], "float64"), how, positions)
            )
        offsets, size = {}, 0
        for arg, _, positions in items:
            for position in positions:
                offsets[position] = size, build.nodes[arg].dtype
                own = math.prod(nodes[position].shape) * np.dtype(build.nodes[arg].dtype).itemsize
                size += own + -own % 8
        args, hows, _ = zip(*items, strict=True)
        function = ArrayFunction(self._exchange, (("how", hows),), _no_op)
        shapes = (*(build.nodes[x].shape for x in args), (size,))
        received = build.add(Node("call", args, "int8", (size,), None, (function, shapes)))
        for position, (offset, dtype) in offsets.items():
            node = nodes[position]
            part = build.add(Node("part", (received,), dtype, node.shape, node.owner, offset))
            self._whole[position] = build.cast(part, node.dtype)

    def _place(self, place: Place) -> Place:
        shard = self._of_buffers.get(place.buffer)
        return place._replace(shape=shard.of(place.shape)) if shard else place


def of_blocks(shape: Shape, shard: Shard) -> Shard:
    """A rank holds the blocks of its own entries, which are no part of any whole array."""
    whole, own = (size_of_blocks(math.prod(x)) for x in (shape, shard.of(shape)))
    return Shard(-1, 0, own, whole)


def _no_op(*_: object) -> None:
    raise TypeError("A sharded step has no form as a PyTensor graph.")
