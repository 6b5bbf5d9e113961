"""A step's kernels and tables on one device."""

from collections.abc import Callable, Sequence

import numpy as np

from optrules.cuda.driver import Device
from optrules.cuda.grid import lay_out
from optrules.plan.dataflow import Dataflow
from optrules.plan.library import Library
from optrules.plan.loops import Layouts

_PARCEL_SIZE = 4000  # Bytes, as in prelude.cuh. All of a kernel's arguments must fit in 4096.


class Mirror:
    """Whole words of device memory that follow bytes on the host, without the host waiting."""

    def __init__(self, device: Device, size: int) -> None:
        self._memory, self._sent = device.allocate(size), bytes(size)
        self.address = self._memory.address

    def update(self, data: bytes, deliver: Callable[..., None]) -> None:
        if data == self._sent:
            return
        sent, self._sent = self._sent, b""  # If this is interrupted, the next call sends it all.
        for start in range(0, len(data), _PARCEL_SIZE):
            parcel = data[start : start + _PARCEL_SIZE]
            if parcel != sent[start : start + _PARCEL_SIZE]:
                deliver(1, self.address + start, len(parcel) // 8, parcel)
        self._sent = data


class Program:
    """Runs a dataflow that has no requirements. Make and run it while its device is current."""

    def __init__(self, device: Device, flow: Dataflow, layouts: Layouts, library: Library) -> None:
        grid, self._layouts, self._library = lay_out(flow, layouts), layouts, library
        self.deliver = device.kernel(grid.source, "deliver", f"Pq{_PARCEL_SIZE}s")
        # Reductions overwrite their places here, so the initial values are sent only once.
        initial = np.frombuffer(grid.workspace.initial, "uint8")
        sizes = (grid.tables.nbytes, grid.workspace.scratch_size, initial.size)
        self._memory = [device.allocate(size) for size in sizes]
        tables, *self._workspace = (memory.address for memory in self._memory)
        device.upload(tables, grid.tables)
        device.upload(self._workspace[-1], initial)
        self._buffers = Mirror(device, 8 * (2 + len(flow.buffers)))
        self._launches = [
            (
                device.kernel(grid.source, f"stage_{number}", "PPP"),
                # The buffers SCRATCH and INITIAL are -2 and -1.
                (blocks, tables, tables + 8 * first_word, self._buffers.address + 16),
                calls,
            )
            for number, (first_word, blocks, calls) in enumerate(grid.launches)
        ]

    def run(self, addresses: Sequence[int] | np.ndarray) -> None:
        """Queue one step on the buffers at these addresses."""
        table = np.concatenate([self._workspace, addresses], dtype="int64")
        self._buffers.update(table.tobytes(), self.deliver)
        for launch, args, calls in self._launches:
            if calls:
                self._library.call(calls, lambda buffer: int(table[buffer + 2]), self._layouts)
            launch(*args)
