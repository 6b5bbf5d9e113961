"""The buffers that an `Optimizer` owns: its state, and what it follows on the host."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant

from optrules.arrays.backend import Backend, Memory
from optrules.arrays.entries import InMemory
from optrules.arrays.standalone import Standalone
from optrules.arrays.views import View, dense_layout
from optrules.core.entries import Entry, as_floats, described
from optrules.graph import Tensor
from optrules.graph.checks import shape_message
from optrules.plan.dataflow import Buffer


class Resident:
    """State and constant arrays. A slot has the order of axes that its parameter has in `views`."""

    def __init__(self, memory: Memory, step: Standalone, views: Sequence[View]) -> None:
        slots = step.store.slots.values()
        constants = [x for x in step.indices if isinstance(x, Constant)]
        blocks = {
            x: memory.allocate(_size(step.buffer(x)))
            for x in dict.fromkeys([*(slot.region.variable for slot in slots), *constants])
        }
        self.addresses = {x: block.address for x, block in blocks.items()}
        for x in constants:
            memory.upload(self.addresses[x], x.data)
        self.layouts: dict[tuple[int, int], tuple[int, ...]] = {}
        self.entries: list[Entry] = []
        for slot in slots:
            start, variable, layout = slot.start, slot.region.variable, None
            offset = (slot.region.offset or 0) * start.itemsize
            if slot.param and start.shape == slot.param.shape:
                layout = dense_layout(views[slot.param.position], start.itemsize)
            if layout:
                self.layouts[step.indices[variable], offset] = layout
            where = self.addresses[variable] + offset, start.dtype.name, start.shape, layout
            find = _Held(View(slot.name, *where, 0, start.nbytes), blocks[variable])
            entry = InMemory(**described(slot), memory=memory, find=find)
            if entry.start is not None and entry.start.any():
                entry.write(entry.start)
            self.entries.append(as_floats(entry) if slot.in_bfloat16 else entry)
        self._blocks = blocks


class _Held:
    """Gives a view, and keeps its memory alive."""

    def __init__(self, view: View, block: Any) -> None:
        self._view, self._block = view, block

    def __call__(self) -> View:
        return self._view


class Followed:
    """Shared variables and numbers, which are read at each step."""

    def __init__(self, backend: Backend, step: Standalone) -> None:
        self._buffers = {x: step.buffer(x) for x in step.host_inputs}
        self._sizes = [_size(buffer) + -_size(buffer) % 8 for buffer in self._buffers.values()]
        start = backend.follow(sum(self._sizes))
        self.addresses = {x: start + sum(self._sizes[:i]) for i, x in enumerate(self._buffers)}

    def data(self, given: Mapping[Tensor, Any]) -> bytes:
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


def _size(buffer: Buffer) -> int:
    return math.prod(buffer.shape) * np.dtype(buffer.dtype).itemsize
