"""Reads and writes an `Optimizer`'s parameters and state from the host."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from optrules.arrays.backend import Memory
from optrules.arrays.views import View
from optrules.core.entries import Entry
from optrules.graph.bfloat16 import nearest, widened


@dataclass(eq=False)
class InMemory(Entry):
    """`find` says where the value is now. Both methods wait for the queued steps.

    A value that is held in bfloat16 shows as float32.
    """

    memory: Memory
    find: Callable[[], View]
    after_writing: Callable[[], None] = lambda: None

    def read(self) -> np.ndarray:
        view = self.find()
        value = self._within(view, self._span(view))
        return np.asarray(widened(value) if view.dtype == "bfloat16" else value, order="C")

    def write(self, value: np.ndarray) -> None:
        view = self.find()
        # What lies between the elements of a strided array must stay.
        span = np.empty(view.high, "uint8") if view.layout is None else self._span(view)
        self._within(view, span)[...] = nearest(value) if view.dtype == "bfloat16" else value
        with self.memory.current([view.stream]):
            self.memory.upload(view.address + view.low, span)
        self.after_writing()

    def _span(self, view: View) -> np.ndarray:
        with self.memory.current([view.stream]):
            return self.memory.download(view.address + view.low, (view.high - view.low,), "uint8")

    def _within(self, view: View, span: np.ndarray) -> np.ndarray:
        dtype = "int16" if view.dtype == "bfloat16" else view.dtype
        return np.ndarray(self.shape, dtype, span, -view.low, view.strides)
