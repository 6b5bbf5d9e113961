"""An `Optimizer`'s own state, and how the host reads and writes that and the parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from optrules.arrays.backend import Memory
from optrules.arrays.host_inputs import size_of
from optrules.arrays.stepper import Stepper
from optrules.arrays.views import View, dense_layout
from optrules.graph.bfloat16 import nearest, widened
from optrules.records.entries import Entry, fields_of
from optrules.state.slots import Slot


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
        return np.asarray(widened(value) if view.dtype == "bfloat16" else value, self.dtype, "C")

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


def packed_state(stepper: Stepper) -> list[Entry]:
    """Allocate and fill the state. A slot has its parameter's order of axes."""
    step, memory = stepper.step, stepper.backend.memory
    with memory.current():
        variables = dict.fromkeys(cell.region.variable for cell in step.store.cells)
        blocks = {step.indices[x]: memory.allocate(size_of(step.buffer(x))) for x in variables}
    stepper.addresses[list(blocks)] = [block.address for block in blocks.values()]

    def held(slot: Slot) -> Entry:
        cell, fields = slot.cell, fields_of(slot)
        (buffer, offset, dtype, _), start, layout = step.place(cell), cell.start, None
        if cell.param and start.shape == cell.param.shape:
            layout = dense_layout(stepper.operands.views[cell.param.position], start.itemsize)
        if layout:
            stepper.layouts[buffer, offset] = layout
        address = blocks[buffer].address + offset
        view = View(cell.name, address, dtype, start.shape, layout, 0, start.nbytes)
        entry = InMemory(**fields, memory=memory, find=partial(_held, view, blocks))
        if fields["start"].any():
            entry.restart()
        return entry

    return list(map(held, step.store.slots.values()))


def _held(view: View, keeping_it_alive: object) -> View:
    return view
