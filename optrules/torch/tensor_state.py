"""A rule's state as torch tensors, which are made at each parameter's first gradient."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from optrules.arrays.array_step import ArrayStep
from optrules.arrays.backend import MemoryBlock
from optrules.arrays.stepper import Stepper
from optrules.arrays.views import dense_layout
from optrules.graph import Tensor
from optrules.plan.variants import unpacked
from optrules.records.entries import Entry, fields_of
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import enclosing_clock
from optrules.state.slots import Cell, Slot
from optrules.torch import coded_shards
from optrules.torch.dtensors import LocalShard, is_dtensor, local_memory, local_part
from optrules.torch.local_tensors import Local
from optrules.torch.slot_names import SHAPE, STEP, is_slot_name, torch_names
from optrules.torch.state_contents import Contents
from optrules.torch.tensor_entries import InTensor, write_to

Slots = dict[str, torch.Tensor]
# A checkpoint may be taken in inference mode, whose tensors could not be written to later.
_for_training = torch.inference_mode(False)


def with_own_buffers(step: ArrayStep) -> tuple[ArrayStep, dict[Cell, int]]:
    """Take the cells out of their packs, but for scalars, which are faster side by side."""
    cells = step.store.cells
    large = {cell.region.variable for cell in cells if cell.param and cell.start.ndim}
    own = [cell for cell in cells if cell.region.variable in large]
    flow = unpacked(step.flow, list(map(step.place, own)))
    return replace(step, flow=flow), {x: i for i, x in enumerate(own, len(step.flow.buffers))}


class TensorState:
    """Keeps `shown`, which is torch's `optimizer.state`, and the kernels' addresses the same.

    The cells in `buffers` are zeros to the kernels until their parameter has state. Those that are
    `like` their parameter follow its layout and its placement.

    Only `shown` keeps their memory alive, so that clearing or offloading it frees that at once. So
    before each use, call `take_up` unless it `is_unchanged`.
    """

    @_for_training
    def __init__(
        self,
        stepper: Stepper,
        buffers: Mapping[Cell, int],
        like: Collection[Cell],
        locals_: Mapping[Parameter, Local],
        shown: MutableMapping[torch.Tensor, Slots],
        of_model: Slots,
    ) -> None:
        self._stepper, self._buffers, self.shown = stepper, buffers, shown
        step, self._like, self._locals = stepper.step, like, locals_
        self._params = step.stack.trained
        self._names = torch_names(step.stack, step.store.slots.values())
        self._device = self._params[0].array.device
        self._slots: dict[Parameter | None, list[Slot]] = defaultdict(list)
        self._packs: dict[Tensor, torch.Tensor] = {}
        self._in_packs: dict[Parameter | None, Slots] = {}  # The views that were given out.
        self._extents: dict[Parameter | None, object] = {}  # As the kernels last saw them.
        self._zeros: MemoryBlock | None = None
        views = dict(zip(self._params, stepper.operands.views, strict=False))
        for slot in step.store.slots.values():
            self._slots[slot.param].append(slot)
            cell, variable = slot.cell, slot.cell.region.variable
            if cell not in buffers and variable not in self._packs:
                size = math.prod(step.buffer(variable).shape)
                self._packs[variable] = torch.zeros(size, dtype=_dtype(cell), device=self._device)
            if slot.param and self._is_laid_out_alike(slot):
                layout = dense_layout(views[slot.param], cell.start.itemsize)
                if layout is not None:
                    stepper.layouts[buffers[cell], 0] = layout
        self._is_made = False
        self.of_model = dict(of_model)
        self._adopt(None, self.of_model)
        self.take_up(shown)
        self._is_made = True

    def is_unchanged(self, shown: MutableMapping[torch.Tensor, Slots]) -> bool:
        """Whether nothing was added to `optimizer.state`, taken out, replaced or moved."""
        return shown is self.shown and bool(self._contents and self._contents.are_those_of(shown))

    @_for_training
    def take_up(self, shown: MutableMapping[torch.Tensor, Slots]) -> None:
        """A parameter with nothing in `shown` starts again."""
        self.shown = shown
        self._contents: Contents | None = None
        for p in self._params:
            now = shown.get(p.array, {})
            for x in (x for key, x in self._in_packs.pop(p, {}).items() if x is not now.get(key)):
                x.data = x.clone()  # It has left its pack, whose place is about to be written.
        self.waiting: set[int] = set()  # The parameters with no state, by their place in the step.
        for i, p in enumerate(self._params):
            if given := shown.get(p.array):
                self._adopt(p, given)
                self._drop_unused(p, given)
            else:
                self.waiting.add(i)
                for cell in (x.cell for x in self._slots[p] if x.cell not in self._buffers):
                    write_to(self._tensor(cell, None), cell.start)
        self._point_at_packs()
        self.remember()

    def take_up_one(self, place: int) -> None:
        """Make any state that this parameter lacks. `remember` then spares a `take_up`."""
        p = self._params[place]
        slots = self.shown.setdefault(p.array, {})
        if place in self.waiting or self._extents[p] != _extents(slots):
            self._adopt(p, slots)
            self._point_at_packs()
        if place in self.waiting:
            self.waiting.remove(place)
            self._contents = None

    def remember(self) -> None:
        """Take the state as it is now for unchanged."""
        keys = {p.array: set(map(self._key, self._slots[p])) for p in self._params}
        self._zeros, self._contents = None, Contents(self.shown, keys)

    def cover_absent(self) -> None:
        """Point the cells of the parameters that still have no state at one block of zeros."""
        if self.waiting and self._zeros is None:
            cells = [x.cell for i in self.waiting for x in self._slots[self._params[i]]]
            absent, memory = [x for x in cells if x in self._buffers], self._stepper.backend.memory
            with memory.current():
                self._zeros = memory.allocate(max((x.start.nbytes for x in absent), default=1))
            self._stepper.addresses[[self._buffers[x] for x in absent]] = self._zeros.address

    def hand_over(self, p: Parameter) -> None:
        """Point the kernels at the working copies of a parameter's state, for one step."""
        for slot in self._slots[p] if self.shown.get(p.array) else ():
            if slot.cell in self._buffers and slot.start.shape[:1] == p.shape[:1]:
                copy = self._locals[p].working_copy(self._memory(slot))
                self._stepper.addresses[self._buffers[slot.cell]] = copy.data_ptr()

    def entries(self) -> list[Entry]:
        slots = self._stepper.step.store.slots.values()
        return [InTensor(**fields_of(x), find=partial(self._find, x)) for x in slots]

    def full_names(self, p: Parameter) -> dict[str, str]:
        """Our name for each key of a parameter's state."""
        return {self._key(slot): slot.name for slot in self._slots[p]}

    def shard_of(self, p: Parameter, name: str) -> LocalShard | None:
        """The parameter's, if this slot is sharded as that is."""
        is_like = any(x.name == name and x.cell in self._like for x in self._slots[p])
        return local if is_like and isinstance(local := self._locals.get(p), LocalShard) else None

    def exported(
        self, p: Parameter | None, saved: Collection[tuple[str | None, str | None]]
    ) -> dict[str, Any]:
        """For a state dict. `saved` has the labels and names of the slots to give."""
        found, shown = dict[str, Any](), self.shown[p.array] if p else self.of_model
        for slot in (x for x in self._slots[p] if (p and p.label, x.name) in saved):
            key, cell = self._key(slot), slot.cell
            found[key] = shown[key] if cell in self._buffers else shown[key].clone()
            if key == STEP:  # torch's kernels need a float.
                found[key] = (
                    found[key].cpu().to(torch.float32 if found[key] < 2**24 else torch.float64)
                )
            elif p and cell.start.shape != slot.start.shape:
                if local := self.shard_of(p, slot.name):
                    found[key] = coded_shards.exported(found[key], cell.codec, local, shown[STEP])
                else:
                    found[SHAPE] = torch.tensor(p.shape, device=self._device)
        return found

    def _is_laid_out_alike(self, slot: Slot) -> bool:
        """Whether its array has an entry for each of its parameter's, as 8-bit blocks have not."""
        return slot.cell in self._like and slot.cell.start.shape == slot.start.shape

    def _key(self, slot: Slot) -> str:
        return self._names.get(slot.name, slot.name) if slot.param else slot.name

    def _point_at_packs(self) -> None:
        """`share_memory_` on one view moves its whole pack."""
        for variable, pack in self._packs.items():
            self._stepper.addresses[self._stepper.step.indices[variable]] = pack.data_ptr()

    def _memory(self, slot: Slot) -> torch.Tensor:
        slots = self.shown[slot.param.array] if slot.param else self.of_model
        return local_memory(slots[self._key(slot)])

    def _find(self, slot: Slot, make: bool) -> torch.Tensor | None:
        if (p := slot.param) and not self.shown.get(p.array):
            if not make:
                return None
            self._adopt(p, self.shown.setdefault(p.array, {}))
            self._contents = None  # The new tensors may be just where the old ones were.
        return self._memory(slot)

    @_for_training
    def _adopt(self, p: Parameter | None, slots: Slots) -> None:
        """Point the kernels at these tensors, with copies in place of those that do not fit."""
        found = {}
        for slot in self._slots[p]:
            cell, key, old = slot.cell, self._key(slot), self._given(slot, slots)
            new = found[key] = self._tensor(cell, old)
            if old is None:
                write_to(new, cell.start)
            elif old is not new:
                new.copy_(old.detach())
            if cell in self._buffers:
                self._stepper.addresses[self._buffers[cell]] = new.data_ptr()
            else:
                self._in_packs.setdefault(p, {})[key] = new
            if p and p in self._locals and self._is_laid_out_alike(slot):
                found[key] = self._locals[p].shown(new)
        slots.update(found)
        self._extents[p] = _extents(slots)

    def _drop_unused(self, p: Parameter, slots: Slots) -> None:
        """Those that an option has switched off, or that came straight from a state dict."""
        for key in slots.keys() - set(map(self._key, self._slots[p])):
            if key in self.of_model:
                self.of_model[key].copy_(slots[key])
            if is_slot_name(key) and torch.is_tensor(slots[key]):
                del slots[key]

    def _given(self, slot: Slot, slots: Slots) -> torch.Tensor | None:
        p, key, shape = slot.param, self._key(slot), slot.cell.start.shape
        if (old := slots.get(key, slots.get(enclosing_clock(slot.name) or ""))) is None:
            return None
        old = old if torch.is_tensor(old) else torch.tensor(old, device="cpu")
        old = local_part(old, p.array) if p and is_dtensor(old) else old.to_dense()
        if old.numel() and not old.untyped_storage().nbytes():
            raise ValueError(f"The storage of {key} in the optimizer's state has been freed.")
        is_resized = slot.cell in self._like and old.ndim == len(shape)
        if p and old.shape != shape and (self._is_made or is_resized):
            raise ValueError(
                f"{key} in the state of {p.label} must have shape {shape}, not {tuple(old.shape)}."
            )
        return old if old.shape == shape else None  # An option has changed its form.

    def _tensor(self, cell: Cell, old: torch.Tensor | None) -> torch.Tensor:
        shape, size = cell.start.shape, cell.start.size
        if cell not in self._buffers:
            offset = cell.region.offset or 0
            view = self._packs[cell.region.variable][offset : offset + size].view(shape)
            return old if old is not None and old.is_set_to(view) else view
        like = torch.empty(shape, dtype=_dtype(cell), device="meta")
        if layout := self._stepper.layouts.get((self._buffers[cell], 0)):
            given = iter(layout)
            strides = [next(given) // cell.start.itemsize if n > 1 else 1 for n in shape]
            like = like.as_strided(shape, strides)
        wanted = like.dtype, like.stride(), self._device
        if old is not None and (old.dtype, old.stride(), old.device) == wanted and not old.is_neg():
            return old
        return torch.empty_like(like, device=self._device)


def _extents(slots: Slots) -> object:
    """Where the tensors of one parameter's state lie."""
    own = {
        key: local_memory(x) for key, x in slots.items() if is_slot_name(key) and torch.is_tensor(x)
    }
    return {key: (x.data_ptr(), x.nbytes) for key, x in own.items() if not x.is_sparse}


def _dtype(cell: Cell) -> torch.dtype:
    return getattr(torch, cell.codec.torch_dtype or cell.start.dtype.name)
