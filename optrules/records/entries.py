"""The values that make up a run: its parameters and slots, wherever they are held."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable

from optrules.graph import Shape, Tensor
from optrules.graph.checks import shape_message
from optrules.pickling import Stored
from optrules.state.roles import Metric, SlotRole
from optrules.state.slots import Slot

_GENERATOR_BYTES = 16384  # Room for the largest of NumPy's generators, as JSON.

Values = TypeVar("Values", Tensor, np.ndarray)


@dataclass(eq=False)
class Entry(Stored):
    """A parameter has only its `label`, model-wide state only its `slot`, and other state both.

    `start` broadcasts to the first value of state.
    """

    slot: str | None
    label: str | None
    dtype: str
    shape: Shape
    start: np.ndarray | None
    role: SlotRole | None = field(default=None, kw_only=True)
    scales_rate: bool = field(default=False, kw_only=True)
    flags_a_bad_batch: bool = field(default=False, kw_only=True)
    codec: str = field(default="", kw_only=True)  # The name of that in which the value is held.
    decoded_shape: Shape | None = field(default=None, kw_only=True)

    @property
    def saved(self) -> bool:
        return not isinstance(self.role, Metric) or self.role.saved

    @property
    def scope(self) -> str:
        """That of the layer whose state it is. A parameter has none."""
        return (self.slot or "").rpartition(".")[0]

    @property
    def name(self) -> str:
        if not (self.slot and self.label):
            return f"{self.slot or self.label}"
        return f"{self.slot}{self.codec and ':'}{self.codec}[{self.label}]"

    def restart(self) -> None:
        if self.start is not None:
            self.write(self.start)

    def read(self) -> np.ndarray:
        """The value in C order. It may be the live memory, so do not write to it or keep it."""
        raise NotImplementedError

    def write(self, value: np.ndarray) -> None:
        """Copy in a value that broadcasts to the shape."""
        raise NotImplementedError

    @contextmanager
    def overwritten(self) -> Iterator[np.ndarray]:
        """A C-ordered array to fill with the new value. It may be the live memory."""
        value = np.empty(self.shape, self.dtype)
        yield value
        self.write(value)


@dataclass(eq=False)
class InVariable(Entry):
    """All of a shared variable, or what starts `offset` elements into a packed one."""

    variable: Tensor
    offset: int | None = None

    def read(self) -> np.ndarray:
        # JAX mode leaves its own arrays there, and may have narrowed their dtype.
        value = np.asarray(self.variable.get_value(borrow=True))
        if self.offset is not None:
            value = self._part(value)
        elif value.shape != self.shape:
            raise ValueError(shape_message(self.name, self.shape, value.shape))
        return np.asarray(value, self.dtype, order="C")

    def write(self, value: np.ndarray) -> None:
        if self.offset is None:
            overwrite(self.variable, np.broadcast_to(value, self.shape))
        else:
            whole = np.require(self.variable.get_value(borrow=True), self.dtype, ["C", "W"])
            self._part(whole)[...] = value
            self.variable.set_value(whole, borrow=True)

    @contextmanager
    def overwritten(self) -> Iterator[np.ndarray]:
        live = self.variable.get_value(borrow=True)
        if self.offset is not None and isinstance(live, np.ndarray):
            live = self._part(live)
        if _can_hold(live, self.dtype, self.shape) and live.flags.c_contiguous:
            yield live
        else:
            with super().overwritten() as value:
                yield value

    @property
    def tensor(self) -> Tensor:
        """The value, in a graph."""
        return self.variable if self.offset is None else self._part(self.variable)

    def within(self, whole: Tensor, value: Tensor) -> Tensor:
        """An expression for the variable: `whole`, with `value` in this entry's place."""
        if self.offset is None:
            return value
        return whole[self.offset : self.offset + math.prod(self.shape)].set(value.ravel())

    def _part(self, whole: Values) -> Values:
        return whole[self.offset :][: math.prod(self.shape)].reshape(self.shape)


@dataclass(eq=False)
class InGenerator(Entry):
    """The state of a shared random generator, as JSON that is padded with spaces."""

    dtype: str = field(default="uint8", init=False)
    shape: Shape = field(default=(_GENERATOR_BYTES,), init=False)
    start: np.ndarray = field(init=False)
    variable: SharedVariable

    def __post_init__(self) -> None:
        self.start = self.read()

    def read(self) -> np.ndarray:
        return self.encoded(self.variable.get_value(borrow=True).bit_generator.state)

    @staticmethod
    def encoded(state: Mapping[str, object]) -> np.ndarray:
        text = json.dumps(state, default=np.ndarray.tolist).ljust(_GENERATOR_BYTES)
        return np.frombuffer(text.encode(), "uint8")

    def write(self, value: np.ndarray) -> None:
        state = json.loads(value.tobytes())
        if "jax_state" not in state:  # JAX mode has keys of its own, which draw other numbers.
            self.variable.get_value(borrow=True).bit_generator.state = state


def overwrite(variable: Tensor, value: np.ndarray) -> None:
    """Set a shared variable in the array that it has, so that a borrowed array still follows it."""
    live = variable.get_value(borrow=True)
    if _can_hold(live, variable.dtype, value.shape):
        live[...] = value
    else:
        variable.set_value(np.array(value, variable.dtype, order="C"), borrow=True)


def _can_hold(live: object, dtype: str, shape: Shape) -> bool:
    if not isinstance(live, np.ndarray):
        return False
    return live.flags.writeable and (live.dtype, live.shape) == (dtype, shape)


def fields_of(slot: Slot) -> dict[str, Any]:
    """Those of the slot's `Entry`."""
    start, codec = slot.cell.start, slot.cell.codec
    # One number, which pickle would otherwise write out in full.
    is_uniform = start.size and not any(start.strides)
    return {
        "slot": slot.name,
        "label": slot.param and slot.param.label,
        "dtype": start.dtype.name,
        "shape": start.shape,
        "start": np.array(start.flat[0]) if is_uniform else start,
        "role": slot.role,
        "scales_rate": slot.scales_rate,
        "codec": codec.name,
        "decoded_shape": slot.start.shape,
    }
