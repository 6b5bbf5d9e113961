"""All the slots of one call, and the shared variables that hold them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace

import numpy as np
import pytensor

from optrules.graph import Shape, Tensor
from optrules.graph.precision import as_given
from optrules.graph.step_number import step_number
from optrules.plan.lifting import Region
from optrules.stacks.parameters import Parameter
from optrules.state.bfloat16_codec import BFLOAT16
from optrules.state.codecs import EXACT, Codec
from optrules.state.slots import Cell, Slot, Storage

_PAGE, _CACHE_LINE = 4096, 64


class Store:
    """All the slots of one call.

    With an `alignment`, like slots share one flat shared variable, and each starts at a multiple
    of that many elements. With None, each slot has a variable of its own.
    """

    checked: Callable[[Tensor, Shape], Tensor]  # Makes a value wait for the step's shape checks.

    def __init__(self, alignment: int | None) -> None:
        self.slots: dict[tuple[str, Parameter | None], Slot] = {}
        self.by_scope: dict[str, list[Slot]] = defaultdict(list)
        self.counts: dict[Parameter, Slot] = {}  # The steps that each parameter has taken.
        self.own_t: dict[Parameter, Tensor] = {}  # One more than that.
        self.moves_absent = False  # Whether a parameter can move in a call with no gradient.
        self._alignment = alignment
        self._packs: dict[tuple[str, str], Tensor] = {}
        self._sizes: dict[Tensor, int] = defaultdict(int)

    @property
    def cells(self) -> list[Cell]:
        return [slot.cell for slot in self.slots.values()]

    def add(
        self, name: str, param: Parameter | None, start: np.ndarray, storage: Storage | None = None
    ) -> Slot:
        rows, codec = storage or Storage()
        if param is None or start.shape[:1] != param.shape[:1]:
            rows = None
        if (held := codec.first(start)).nbytes > start.nbytes:  # Too small to gain by it.
            held, codec = start, EXACT
        elif param and start.shape == param.shape and _is_too_thin(param, codec):
            held, codec = BFLOAT16.first(start), BFLOAT16
        if rows and held.shape != start.shape:
            raise ValueError(f"{name} cannot be held as {codec.name}, if only some rows step.")
        cell = self._cell(name, param, held, codec, packs=not rows)
        slot = self.slots[name, param] = Slot(name, param, start, cell, rows)
        self.by_scope[name.rpartition(".")[0]].append(slot)
        return slot

    def counter(self, name: str, param: Parameter | None) -> Slot:
        """A slot that goes up by 1."""
        count = self.add(name, param, np.array(0, "int64"))
        count.assign(count.old + 1)
        return count

    def count_steps(self, scope: str, param: Parameter) -> None:
        self.counts[param] = self.counter(f"{scope}.own_t", param)
        self.own_t[param] = step_number(self.counts[param].new)

    def _cell(
        self, name: str, param: Parameter | None, start: np.ndarray, codec: Codec, packs: bool
    ) -> Cell:
        shape, dtype = start.shape, start.dtype.name
        owner = None if param is None else param.position
        if param is None or not packs or self._alignment is None:
            label = name if param is None else f"{name}[{param.label}]"
            view = pytensor.shared(np.zeros(shape, dtype), label, shape=shape, borrow=True)
            region = Region(view, shape, owner, f"State {label}")
            if param is None or not shape:  # Its new value may not depend on any gradient.
                view = self.checked(view, shape)
        else:
            if (name, dtype) not in self._packs:
                self._packs[name, dtype] = pytensor.shared(np.empty(0, dtype), name)
            pack = self._packs[name, dtype]
            offset = self._reserve(pack, shape)
            view = pack[offset : self._sizes[pack]].reshape(shape)
            region = Region(pack, shape, owner, f"State {name}", offset)
        return Cell(name, param, start, codec, region, as_given(view), view)

    def _reserve(self, pack: Tensor, shape: Shape) -> int:
        offset = self._sizes[pack] + -self._sizes[pack] % (self._alignment or 1)
        self._sizes[pack] = offset + math.prod(shape)
        return offset

    def widen(self, copies: Mapping[Parameter, list[Parameter]]) -> dict[Tensor, dict[int, int]]:
        """Give each parameter the packed slots of its model. Returns their offsets, by pack."""
        by_model, counts = defaultdict(list), dict(self.counts)
        for name, param in list(self.slots):
            if param:
                by_model[param].append(self.slots.pop((name, param)))
        self._sizes.clear()
        offsets: dict[Tensor, dict[int, int]] = defaultdict(dict)
        models = {p: model for model, each in copies.items() for p in each}
        for p in sorted(models, key=lambda p: p.position):
            for slot in by_model[models[p]]:
                self.slots[slot.name, p] = twin = copy(slot)
                cell, pack = slot.cell, slot.cell.region.variable
                if p.shape != models[p].shape and slot.start.shape:
                    twin.start = np.broadcast_to(slot.start.flat[0], p.shape)
                    cell = replace(cell, start=cell.codec.first(twin.start))
                offsets[pack][p.position] = offset = self._reserve(pack, cell.start.shape)
                region = cell.region._replace(
                    shape=cell.start.shape, owner=p.position, offset=offset
                )
                twin.param, twin.cell = p, replace(cell, param=p, region=region)
                if slot is counts[models[p]]:
                    self.counts[p] = twin
        self.allocate()
        return offsets

    def allocate(self) -> None:
        """Give the packed variables their sizes. No memory is touched until `fill`."""
        uses = Counter(name for name, _ in self._packs)
        uses.update(name for name, param in self.slots if param is None)
        for number, ((name, dtype), pack) in enumerate(self._packs.items()):
            pack.name = name if uses[name] == 1 else f"{name}.{dtype}"
            pack.set_value(_staggered(self._sizes[pack], dtype, number), borrow=True)

    def fill(self) -> None:
        for cell in self.cells:
            start, region = cell.start, cell.region
            if any(start.strides) or start.flat[:1].any():  # Zeros take no memory until a step.
                flat = region.variable.get_value(borrow=True).reshape(-1)
                flat[region.offset or 0 :][: start.size].reshape(start.shape)[...] = start


def _is_too_thin(param: Parameter, codec: Codec) -> bool:
    """A shard may end after any slice, so a state dict needs room for the scales of each.

    For a vector, codes and scales would then take more than bfloat16's two bytes an entry.
    """
    if param.sharded_axis is None:
        return False
    entries = param.slice_size(param.sharded_axis)
    return entries > 0 and entries + codec.scale_bytes(entries) >= 2 * entries


def _staggered(size: int, dtype: str, number: int) -> np.ndarray:
    """Zeros that start at the `number`-th of many places in a page.

    Large arrays otherwise all start alike, so a loop over many would fight for the same cache sets.
    """
    width = np.dtype(dtype).itemsize
    if size * width < 16 * _PAGE:
        return np.zeros(size, dtype)
    room = np.zeros(size + _PAGE // width, dtype)
    return room[((number + 1) * 5 * _CACHE_LINE - room.ctypes.data) % _PAGE // width :][:size]
