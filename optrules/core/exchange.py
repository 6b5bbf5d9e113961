"""A point in a step where tensors are packed, changed as whole vectors, and read back."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from optrules.fusion.fuse import fuse
from optrules.graph import Tensor
from optrules.graph.precision import as_given, as_update, settle
from optrules.graph.repeating import substituted
from optrules.plan.lifting import Region


class Exchange:
    """`change` takes a vector for each dtype, and returns new ones. `results` are views of those.

    A fused step packs into shared buffers, so that it allocates nothing. They are not state.
    """

    def __init__(
        self, name: str, tensors: Sequence[Tensor], change: Callable[..., Sequence[Tensor]]
    ) -> None:
        self.change, self.tensors = change, [settle(x) for x in tensors]
        sizes: dict[str, int] = defaultdict(int)
        offsets = []
        for x in self.tensors:
            offsets.append(sizes[x.dtype])
            sizes[x.dtype] += math.prod(x.type.shape)
        self.buffers = {
            dtype: pytensor.shared(np.zeros(size, dtype), f"{name}.buffer.{dtype}", borrow=True)
            for dtype, size in sizes.items()
        }
        # Until `connect`, the buffers stand for the changed vectors.
        self.regions: dict[Tensor, Region] = {}
        for owner, (x, offset) in enumerate(zip(self.tensors, offsets, strict=True)):
            buffer, shape = self.buffers[x.dtype], x.type.shape
            view = as_given(buffer[offset : offset + math.prod(shape)].reshape(shape))
            self.regions[view] = Region(buffer, shape, owner if shape else None, name, offset)
        self.results = list(self.regions)

    def connect(
        self, values: Mapping[Tensor, Tensor], regions: Mapping[Tensor, Region], op: Any
    ) -> dict[Tensor, Tensor]:
        """The step's new `values`, now drawn from the changed vectors."""
        if op:
            packed = fuse(list(zip(self.regions.values(), self.tensors, strict=True)), regions, op)
        else:
            packed = {
                buffer: pt.concatenate([x.ravel() for x in self.tensors if x.dtype == dtype])
                for dtype, buffer in self.buffers.items()
            }
        changed = dict(zip(packed, self.change(*packed.values()), strict=True))
        connected = dict(zip(values, substituted(list(values.values()), changed), strict=True))
        return connected | {x: as_update(x, value) for x, value in changed.items() if op}
