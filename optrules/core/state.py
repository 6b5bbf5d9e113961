"""Optimizer state: the `state` object that rules use, and the shared variables behind it."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt

from optrules.core.arguments import Parameter
from optrules.core.roles import Average, Metric, Role
from optrules.core.rows import Rows
from optrules.graph import Shape, Tensor
from optrules.graph.bfloat16 import FromBfloat16, ToBfloat16, nearest
from optrules.graph.precision import as_given, settle
from optrules.graph.step_number import step_number
from optrules.plan.dataflow import DTYPES
from optrules.plan.lifting import Region

_PAGE, _CACHE_LINE = 4096, 64


class Storage(NamedTuple):
    """How a layer holds a parameter's state: only some `rows`, and moments perhaps in bfloat16."""

    rows: Rows | None = None
    bfloat16: bool = False


@dataclass(eq=False)
class Slot:
    """One piece of state, of one parameter or of the whole model.

    `old` and `new` are as its layer sees them, until `close` makes them what is stored.
    """

    name: str
    param: Parameter | None
    start: np.ndarray
    region: Region
    stored: Tensor
    storage: Storage
    role: Role | None = None
    scales_rate: bool = False

    def __post_init__(self) -> None:
        rows = self.storage.rows
        self._held = self.old = self.new = rows.of(self.stored) if rows else self.stored
        if self.param and self.storage.bfloat16:
            value = FromBfloat16()(self._held).astype(self.param.variable.dtype)
            self.old = self.new = as_given(value)

    def assign(self, value: Any) -> None:
        self.new = conformed(value, self.old, f"The value given to {self.name}")

    def close(self, when: Tensor | None, t: Tensor = None) -> None:
        """Store the new value on calls where the scalar `when` holds. `t` seeds any rounding."""
        value, (rows, bfloat16) = self.new, self.storage
        if value is self.old:
            self.old = self.new = self.stored
            return
        if bfloat16:
            salt = pt.constant(np.int32(zlib.crc32(self.name.encode()) >> 1))
            value = settle(ToBfloat16()(value.astype("float32"), t.astype("int32"), salt))
        if when is not None:
            value = conformed(pt.switch(when, value, self._held), self._held, self.name)
        self.old, self.new = self.stored, rows.into(self.stored, value) if rows else value


def conformed(value: Any, like: Tensor, what: str) -> Tensor:
    """`value` in the dtype and static shape of `like`. A scalar fills the shape."""
    if not isinstance(value, pt.TensorVariable | np.ndarray | np.generic | float | int):
        raise TypeError(f"{what} must be a tensor, not {value!r}.")
    value = settle(pt.as_tensor_variable(value)).astype(like.dtype)
    shape, wanted = value.type.shape, like.type.shape
    if not shape:
        return pt.second(like, value) if wanted else value
    if len(shape) != len(wanted) or any(
        None not in (n, m) and n != m for n, m in zip(shape, wanted, strict=True)
    ):
        raise ValueError(f"{what} has shape {shape}, but must have shape {wanted}.")
    return value if shape == wanted else pt.specify_shape(value, wanted)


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

    def add(
        self, name: str, param: Parameter | None, start: np.ndarray, storage: Storage | None = None
    ) -> Slot:
        rows, bfloat16 = storage or Storage()
        if param is None or start.shape[:1] != param.shape[:1]:
            rows = None
        if bfloat16:
            start = np.broadcast_to(nearest(start.flat[:1].sum()), start.shape)
        shape, dtype = start.shape, start.dtype.name
        owner = None if param is None else param.position
        if param is None or rows or self._alignment is None:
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
        slot = Slot(name, param, start, region, as_given(view), Storage(rows, bfloat16))
        self.slots[name, param] = slot
        self.by_scope[name.rpartition(".")[0]].append(slot)
        return slot

    def count_steps(self, scope: str, param: Parameter) -> None:
        count = self.counts[param] = self.add(f"{scope}.own_t", param, np.array(0, "int64"))
        count.assign(count.old + 1)
        self.own_t[param] = step_number(count.new)

    def _reserve(self, pack: Tensor, shape: Shape) -> int:
        offset = self._sizes[pack] + -self._sizes[pack] % (self._alignment or 1)
        self._sizes[pack] = offset + math.prod(shape)
        return offset

    def widen(self, copies: Mapping[Parameter, list[Parameter]]) -> dict[Tensor, dict[int, int]]:
        """Give each parameter the packed slots of its model. Returns their offsets, by pack."""
        by_model, counts = defaultdict(list), dict(self.counts)
        for key in [key for key in self.slots if key[1]]:
            by_model[key[1]].append(self.slots.pop(key))
        self._sizes.clear()
        offsets: dict[Tensor, dict[int, int]] = defaultdict(dict)
        models = {p: model for model, each in copies.items() for p in each}
        for p in sorted(models, key=lambda p: p.position):
            for slot in by_model[models[p]]:
                pack = slot.region.variable
                offsets[pack][p.position] = offset = self._reserve(pack, slot.start.shape)
                region = slot.region._replace(owner=p.position, offset=offset)
                self.slots[slot.name, p] = twin = copy(slot)
                twin.param, twin.region = p, region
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
        for slot in self.slots.values():
            if not any(slot.start.strides) and not slot.start.flat[:1].any():
                continue  # Zeros take no memory until the first step.
            flat = slot.region.variable.get_value(borrow=True).reshape(-1)
            flat[slot.region.offset or 0 :][: slot.start.size].reshape(slot.start.shape)[...] = (
                slot.start
            )


def _staggered(size: int, dtype: str, number: int) -> np.ndarray:
    """Zeros that start at the `number`-th of many places in a page.

    Large arrays otherwise all start alike, so a loop over many would fight for the same cache sets.
    """
    width = np.dtype(dtype).itemsize
    if size * width < 16 * _PAGE:
        return np.zeros(size, dtype)
    room = np.zeros(size + _PAGE // width, dtype)
    return room[((number + 1) * 5 * _CACHE_LINE - room.ctypes.data) % _PAGE // width :][:size]


class State:
    """Named values that last from one step to the next.

    Reading `state.m` gives the slot's latest value, and assigning to it sets the next. A slot
    starts as zeros like the parameter unless `declare` says otherwise.

    In a rule, `state["model"]` holds float64 scalars for the whole model, and `state[t]` those that
    go with the parameter's step count. In a wrapper, `state` itself is for the whole model, and
    `state[p]` is the state of parameter `p`.
    """

    _store: Store
    _scope: str
    _param: Parameter | None
    _storage: Storage
    _others: Mapping[Any, "State"]
    _blank: np.ndarray
    _redeclares: bool

    def __init__(
        self,
        store: Store,
        scope: str,
        param: Parameter | None = None,
        storage: Storage | None = None,
        *,
        others: Mapping[Any, "State"] | None = None,
        blank: np.ndarray | None = None,
        redeclares: bool = False,
    ) -> None:
        if blank is None:
            dtype, shape = ("float64", ()) if param is None else (param.variable.dtype, param.shape)
            blank = np.broadcast_to(np.zeros((), dtype), shape)
        vars(self).update(_store=store, _scope=scope, _param=param, _storage=storage or Storage())
        vars(self).update(_others=others or {}, _blank=blank, _redeclares=redeclares)

    def declare(self, **starts: Any) -> None:
        """Set slots' first values, before they are used.

        A number fills the usual shape, and an array keeps its own shape and dtype. A `Metric` or
        an `Average` also gives the slot that role.
        """
        for name, start in starts.items():
            role = start if isinstance(start, Role) else None
            if isinstance(role, Average) and self._param is None:
                raise TypeError(f"state.{name} of {self._scope} must be one parameter's Average.")
            if role is not None:
                start = role.start if isinstance(role, Metric) else 0
            if (f"{self._scope}.{name}", self._param) in self._store.slots:
                if self._redeclares:
                    continue
                raise ValueError(f"Declare state.{name} of {self._scope} once, before it is used.")
            if not isinstance(start, np.ndarray | np.generic | float | int):
                raise TypeError(
                    f"state.{name} of {self._scope} must start as a number or a NumPy array, "
                    f"not {start!r}. To start from a tensor, switch on t."
                )
            if isinstance(start, np.ndarray) and start.dtype.name not in DTYPES:
                raise TypeError(
                    f"state.{name} of {self._scope} cannot be {start.dtype}. "
                    f"Use one of: {', '.join(DTYPES)}."
                )
            self._slot(name, start, exact=role is not None).role = role

    @property
    def shape_of_parameter(self) -> Shape:
        """For declaring slots. Under `sparse_rows` it is the table's, where `p` is only rows."""
        return self._blank.shape

    @property
    def own_t(self) -> Tensor:
        """This step's number, from 1, among those in which the parameter has had a gradient.

        It is what a rule gets as `t`. A wrapper or a joint rule gets the model's count there.
        """
        if self._param is None:
            raise TypeError(f"In {self._scope}, own_t is one parameter's: write state[p].own_t.")
        return self._store.own_t[self._param]

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._slot(name).new

    def __setattr__(self, name: str, value: Any) -> None:
        self._slot(name).assign(value)

    def __getitem__(self, key: Any) -> "State":
        if key not in self._others:
            wanted = "one of its params" if self._param is None else '"model" or t'
            raise ValueError(f"state[...] in {self._scope} needs {wanted}, not {key!r}.")
        return self._others[key]

    def _slot(self, name: str, start: Any = 0, exact: bool = False) -> Slot:
        name, param = f"{self._scope}.{name}", self._param
        if (name, param) in self._store.slots:
            return self._store.slots[name, param]
        exact = exact or isinstance(start, np.ndarray)
        if not isinstance(start, np.ndarray):
            start = np.broadcast_to(np.array(start, self._blank.dtype), self._blank.shape)
        storage = Storage(self._storage.rows) if exact else self._storage
        return self._store.add(name, param, start, storage)
