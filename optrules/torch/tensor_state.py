"""A rule's state as torch tensors, which are made at each parameter's first gradient."""

from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch

from optrules.arrays.array_step import ArrayStep
from optrules.arrays.backend import MemoryBlock
from optrules.arrays.stepper import Stepper
from optrules.arrays.views import dense_layout
from optrules.graph import Tensor
from optrules.plan.variants import unpacked
from optrules.records.entries import Entry, entry_for
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import enclosing_clock
from optrules.state.slots import Cell

Slots = dict[str, torch.Tensor]


def with_own_buffers(step: ArrayStep) -> tuple[ArrayStep, dict[Cell, int]]:
    """Take the cells out of their packs, but for scalars, which are faster side by side."""
    cells = step.store.cells
    large = {cell.region.variable for cell in cells if cell.param and cell.start.ndim}
    own = [cell for cell in cells if cell.region.variable in large]
    flow = unpacked(step.flow, list(map(step.place, own)))
    return replace(step, flow=flow), {x: i for i, x in enumerate(own, len(step.flow.buffers))}


class TensorState:
    """Keeps `shown`, which is torch's `optimizer.state`, and the kernels' addresses the same.

    The cells in `buffers` are zeros to the kernels until their parameter has state.
    """

    def __init__(
        self,
        stepper: Stepper,
        buffers: Mapping[Cell, int],
        shown: MutableMapping[torch.Tensor, Slots],
        of_model: Slots,
    ) -> None:
        self._stepper, self._buffers, self.shown = stepper, buffers, shown
        self._device, step = stepper.params[0].array.device, stepper.step
        self._cells: dict[Parameter | None, list[Cell]] = defaultdict(list)
        self._packs: dict[Tensor, torch.Tensor] = {}
        self._held: dict[Parameter | None, list[torch.Tensor]] = {}
        self._zeros: MemoryBlock | None = None
        views = dict(zip(stepper.params, stepper.operands.views, strict=False))
        for cell in step.store.cells:
            self._cells[cell.param].append(cell)
            variable = cell.region.variable
            if cell not in buffers and variable not in self._packs:
                size = int(np.prod(step.buffer(variable).shape))
                pack = self._packs[variable] = self._new(size, cell)
                stepper.addresses[step.indices[variable]] = pack.data_ptr()
            p = cell.param
            is_like = p and cell in buffers and cell.start.shape == p.shape
            if p and is_like and (layout := dense_layout(views[p], cell.start.itemsize)):
                stepper.layouts[buffers[cell], 0] = layout
        self.of_model = self._adopted(None, of_model)
        self._take_up()

    def follow(self, shown: MutableMapping[torch.Tensor, Slots]) -> None:
        """Notice whatever was added to `optimizer.state`, taken out or replaced."""
        self.shown, now = shown, _tensors_in(shown)
        if len(now) != len(self._tensors) or not all(map(is_, now, self._tensors)):
            self._take_up()

    def _take_up(self) -> None:
        """A parameter with nothing in `shown` starts again."""
        self.waiting: list[int] = []  # The parameters with no state, by their place in the step.
        for i, p in enumerate(self._stepper.params):
            if p in self._cells and self.shown.get(p.array):
                self.shown[p.array] = self._adopted(p, self.shown[p.array])
            elif p in self._cells:
                self._release(p)
                self.waiting.append(i)
        self._settle()

    def start(self, places: list[int]) -> None:
        """Give these waiting parameters their state."""
        for p in (self._stepper.params[i] for i in places):
            self.shown[p.array] = self._adopted(p, {})
        self.waiting = sorted(set(self.waiting) - set(places))
        self._settle()

    def entries(self) -> list[Entry]:
        def held(cell: Cell, fields: dict[str, Any]) -> Entry:
            return InTensor(**fields, find=partial(self._find, cell))

        return [entry_for(slot, held) for slot in self._stepper.step.store.slots.values()]

    def _find(self, cell: Cell, make: bool) -> torch.Tensor | None:
        if (p := cell.param) is None:
            return self.of_model[cell.name]
        if make and not self.shown.get(p.array):  # `follow` does the rest.
            self.shown[p.array] = self._adopted(p, {})
        return self.shown.get(p.array, {}).get(cell.name)

    def _adopted(self, p: Parameter | None, given: Slots) -> Slots:
        """The tensors that the kernels use: those that are given if they fit, or else copies."""
        found = {}
        for cell in self._cells[p]:
            old = given.get(cell.name, given.get(enclosing_clock(cell.name) or ""))
            if old is not None and old.shape != cell.start.shape:
                old = None  # An option has changed its form.
            new = found[cell.name] = self._tensor(cell, old)
            if old is None:
                _write(new, cell.start)
            elif old.data_ptr() != new.data_ptr():
                new.copy_(old)
            if cell in self._buffers:
                self._stepper.addresses[self._buffers[cell]] = new.data_ptr()
        # Aliases, so that the memory stays even if a tensor is given other data.
        self._held[p] = [x.detach() for x in found.values()]
        return found

    def _tensor(self, cell: Cell, old: torch.Tensor | None) -> torch.Tensor:
        shape, size = cell.start.shape, cell.start.size
        if cell not in self._buffers:
            offset = cell.region.offset or 0
            return self._packs[cell.region.variable][offset : offset + size].view(shape)
        like = torch.empty(shape, dtype=_dtype(cell), device="meta")
        if layout := self._stepper.layouts.get((self._buffers[cell], 0)):
            given = iter(layout)
            strides = [next(given) // cell.start.itemsize if n > 1 else 1 for n in shape]
            like = like.as_strided(shape, strides)
        wanted = like.dtype, like.stride(), self._device
        if old is not None and (old.dtype, old.stride(), old.device) == wanted:
            return old
        return torch.empty_like(like, device=self._device)

    def _release(self, p: Parameter) -> None:
        self._held.pop(p, None)
        for cell in (x for x in self._cells[p] if x not in self._buffers):
            _write(self._tensor(cell, None), cell.start)

    def _settle(self) -> None:
        params = self._stepper.params
        absent = [x for i in self.waiting for x in self._cells[params[i]] if x in self._buffers]
        self._absent, self._zeros = absent, None
        self._tensors = _tensors_in(self.shown)

    def cover_absent(self) -> None:
        """Point the cells of the parameters that still have no state at one block of zeros."""
        if self._absent and self._zeros is None:
            memory = self._stepper.backend.memory
            with memory.current():
                self._zeros = memory.allocate(max(x.start.nbytes for x in self._absent))
            self._stepper.addresses[[self._buffers[x] for x in self._absent]] = self._zeros.address

    def _new(self, size: int, cell: Cell) -> torch.Tensor:
        return torch.zeros(size, dtype=_dtype(cell), device=self._device)


@dataclass(eq=False)
class InTensor(Entry):
    """`find(make)` gives the tensor, or None for state that is still at its start."""

    find: Callable[[bool], torch.Tensor | None]

    def read(self) -> np.ndarray:
        if (tensor := self.find(False)) is None:
            return np.full(self.shape, self.start, self.dtype)
        tensor, dtype = tensor.detach().cpu(), getattr(torch, self.dtype)
        return np.asarray(
            tensor.view(dtype) if _is_bits(tensor, dtype) else tensor.to(dtype), order="C"
        )

    def write(self, value: np.ndarray) -> None:
        if (tensor := self.find(value is not self.start)) is not None:
            _write(tensor, value)


def parameter_entry(p: Parameter) -> Entry:
    """A float that NumPy lacks shows as float32."""
    dtype = str(p.array.dtype).removeprefix("torch.")
    dtype = "float32" if dtype == "bfloat16" or dtype.startswith("float8") else dtype
    return InTensor(None, p.label, dtype, p.shape, None, lambda _: p.array)


def _tensors_in(shown: Mapping[torch.Tensor, Slots]) -> list[torch.Tensor]:
    return list(chain.from_iterable(map(dict.values, shown.values())))


def _dtype(cell: Cell) -> torch.dtype:
    return getattr(torch, cell.dtype)


def _is_bits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether NumPy holds this float's bits in an integer."""
    return tensor.is_floating_point() and not dtype.is_floating_point


def _write(tensor: torch.Tensor, value: np.ndarray) -> None:
    if value.size and not any(value.strides):
        value = value.flat[:1].reshape(())
    given = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    with torch.no_grad():
        tensor.copy_(given.view(tensor.dtype) if _is_bits(tensor, given.dtype) else given)
