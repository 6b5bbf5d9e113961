"""Reads and writes an `Optimizer`'s parameters and state from the host."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from optrules.core.entries import Entry
from optrules.gpu.arrays import View
from optrules.gpu.driver import Device


@dataclass(eq=False)
class InDeviceMemory(Entry):
    """`find` says where the value is now. Both methods wait for the queued steps."""

    device: Device
    find: Callable[[], View]

    def read(self) -> np.ndarray:
        view = self.find()
        return np.asarray(self._within(view, self._span(view)), order="C")

    def write(self, value: np.ndarray) -> None:
        view = self.find()
        # What lies between the elements of a strided array must stay.
        span = np.empty(view.high, "uint8") if view.layout is None else self._span(view)
        self._within(view, span)[...] = value
        with self.device.current([view.stream]):
            self.device.upload(view.address + view.low, span)

    def _span(self, view: View) -> np.ndarray:
        with self.device.current([view.stream]):
            return self.device.download(view.address + view.low, (view.high - view.low,), "uint8")

    def _within(self, view: View, span: np.ndarray) -> np.ndarray:
        given = iter(view.layout or ())
        strides = view.layout and [next(given) if n > 1 else 0 for n in self.shape]
        return np.ndarray(self.shape, self.dtype, span, -view.low, strides)
