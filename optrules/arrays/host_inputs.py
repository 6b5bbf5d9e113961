"""What a step reads from the host at each call: shared variables, and numbers such as the loss."""

import math
from collections.abc import Mapping

import numpy as np

from optrules.arrays.array_step import ArrayStep
from optrules.arrays.backend import Backend
from optrules.graph import Tensor
from optrules.graph.checks import shape_message
from optrules.plan.dataflow import Buffer


class HostInputs:
    """Shared variables and numbers, which are read at each step."""

    def __init__(self, backend: Backend, step: ArrayStep) -> None:
        self._buffers = {x: step.buffer(x) for x in step.host_inputs}
        self._sizes = [size_of(buffer) + -size_of(buffer) % 8 for buffer in self._buffers.values()]
        start = backend.follow(sum(self._sizes))
        self.addresses = {x: start + sum(self._sizes[:i]) for i, x in enumerate(self._buffers)}

    def data(self, given: Mapping[Tensor, float | np.ndarray]) -> bytes:
        """Their bytes, with `given` in place of the variables' own values."""
        pieces = []
        for (x, (dtype, shape, label)), size in zip(
            self._buffers.items(), self._sizes, strict=True
        ):
            value = np.asarray(given[x] if x in given else x.get_value(borrow=True), dtype)
            if value.shape != shape:
                raise ValueError(shape_message(x.name or label, shape, value.shape))
            pieces.append(value.tobytes().ljust(size, b"\0"))
        return b"".join(pieces)


def size_of(buffer: Buffer) -> int:
    return math.prod(buffer.shape) * np.dtype(buffer.dtype).itemsize
