"""A point in a step where tensors are packed, summed over MPI ranks, and read back."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pytensor
import pytensor.tensor as pt

from optrules.defining.definition import Configured
from optrules.fusion.base import DataflowOp
from optrules.fusion.fuse import fuse
from optrules.graph import Tensor
from optrules.graph.all_reduce import AllReduce
from optrules.graph.precision import as_given, as_update, settle
from optrules.graph.repeating import substituted
from optrules.plan.lifting import Region
from optrules.ranks.agreement import Ranks, require_alike
from optrules.ranks.divergence import require_together
from optrules.records.record import Record
from optrules.stacks.stack import Layer

if TYPE_CHECKING:
    from optrules.tracing.tracer import Traced


class Exchange:
    """The sum is made on a vector for each dtype, while `when` holds. `results` are views of those.

    A fused step packs into shared buffers, so that it allocates nothing. They are not state.
    """

    def __init__(self, layer: Layer, ranks: Ranks, tensors: Sequence[Tensor], when: Tensor) -> None:
        self.layer, self.ranks, self.when, name = layer, ranks, when, layer.scope
        self.tensors = [settle(x) for x in tensors]
        sizes: dict[str, int] = defaultdict(int)
        offsets = []
        for x in self.tensors:
            offsets.append(sizes[x.dtype])
            sizes[x.dtype] += math.prod(x.type.shape)
        self.buffers = {
            dtype: pytensor.shared(np.zeros(size, dtype), f"{name}.buffer.{dtype}", borrow=True)
            for dtype, size in sizes.items()
        }
        for buffer in self.buffers.values():
            buffer.tag.optrules_scratch = True
        # Until `connect`, the buffers stand for the changed vectors.
        self.regions: dict[Tensor, Region] = {}
        for owner, (x, offset) in enumerate(zip(self.tensors, offsets, strict=True)):
            buffer, shape = self.buffers[x.dtype], x.type.shape
            view = as_given(buffer[offset : offset + math.prod(shape)].reshape(shape))
            self.regions[view] = Region(buffer, shape, owner if shape else None, name, offset)
        self.results = list(self.regions)

    def connect(
        self, values: Mapping[Tensor, Tensor], traced: "Traced", op: type[DataflowOp] | None
    ) -> dict[Tensor, Tensor]:
        """The step's new `values`, now drawn from the changed vectors."""
        if op:
            packed = fuse(
                list(zip(self.regions.values(), self.tensors, strict=True)), traced.regions, op
            )
        else:
            packed = {
                buffer: pt.concatenate([x.ravel() for x in self.tensors if x.dtype == dtype])
                for dtype, buffer in self.buffers.items()
            }
        add_up = AllReduce(self.ranks.comm, len(packed), self.ranks)
        sums = add_up.make_node(pt.as_tensor(self.when), *packed.values()).outputs
        changed = dict(zip(packed, sums, strict=True))
        connected = dict(zip(values, substituted(list(values.values()), changed), strict=True))
        return connected | {x: as_update(x, value) for x, value in changed.items() if op}

    def start(self, traced: "Traced", rule: Configured, record: Record) -> None:
        require_alike(self.ranks.comm, rule, record)
        layers = [x.layer for x in traced.passes if isinstance(x, Exchange)]
        require_together(traced, rule, self.ranks, layers)
        self.ranks.start(record)
