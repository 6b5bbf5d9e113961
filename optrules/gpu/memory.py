"""The buffers that an `Optimizer` owns: its state, and what it follows on the host."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant

from optrules.core.state import Slot
from optrules.gpu.arrays import View
from optrules.gpu.driver import Device
from optrules.gpu.program import Mirror
from optrules.gpu.standalone import Standalone
from optrules.graph import Tensor
from optrules.graph.checks import shape_message
from optrules.plan.dataflow import Buffer


class Resident:
    """State and constant arrays."""

    def __init__(self, device: Device, step: Standalone) -> None:
        slots = step.store.slots.values()
        constants = [x for x in step.indices if isinstance(x, Constant)]
        self._memory = {
            x: device.allocate(_size(step.buffer(x)))
            for x in dict.fromkeys([*(slot.region.variable for slot in slots), *constants])
        }
        self.addresses = {x: memory.address for x, memory in self._memory.items()}
        for x in constants:
            device.upload(self.addresses[x], x.data)
        for slot in slots:
            if slot.start.any():
                device.upload(self.address_of(slot), slot.start)

    def view_of(self, slot: Slot) -> View:
        start = slot.start
        where = (slot.name, self.address_of(slot), start.dtype.name, start.shape)
        return View(*where, layout=None, read_only=False, stream=None, low=0, high=start.nbytes)

    def address_of(self, slot: Slot) -> int:
        return (
            self.addresses[slot.region.variable] + (slot.region.offset or 0) * slot.start.itemsize
        )


class Followed:
    """Shared variables and numbers, which are sent to the device when they change."""

    def __init__(self, device: Device, deliver: Callable[..., None], step: Standalone) -> None:
        self._buffers = {x: step.buffer(x) for x in step.host_inputs}
        self._sizes = [_size(buffer) + -_size(buffer) % 8 for buffer in self._buffers.values()]
        self.mirror = Mirror(device, deliver, sum(self._sizes))
        self.addresses = {
            x: self.mirror.address + sum(self._sizes[:i]) for i, x in enumerate(self._buffers)
        }

    def data(self, given: Mapping[Tensor, Any]) -> bytes:
        """The bytes for `mirror`, with `given` in place of the variables' own values."""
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
