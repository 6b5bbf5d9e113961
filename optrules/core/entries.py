"""The values that make up a run: its parameters and slots, wherever they are held."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optrules.core.state import Slot
from optrules.graph import Shape, Tensor
from optrules.graph.checks import shape_message

_GENERATOR_BYTES = 16384  # Room for the largest of NumPy's generators, as JSON.


@dataclass(eq=False)
class Entry:
    """A parameter has only its `label`, model-wide state only its `slot`, and other state both.

    `start` broadcasts to the first value of state.
    """

    slot: str | None
    label: str | None
    dtype: str
    shape: Shape
    start: np.ndarray | None

    @property
    def name(self) -> str:
        return (
            f"{self.slot}[{self.label}]"
            if self.slot and self.label
            else f"{self.slot or self.label}"
        )

    def read(self) -> np.ndarray:
        """The value in C order. It may be the live memory, so do not write to it or keep it."""
        raise NotImplementedError

    def write(self, value: np.ndarray) -> None:
        """`value` broadcasts to the shape. If it is writeable, it may be kept instead of copied."""
        raise NotImplementedError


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
            value = value if value.shape == self.shape else np.broadcast_to(value, self.shape)
            whole = np.require(value, self.dtype, ["C", "A", "W"])
        else:
            whole = np.require(self.variable.get_value(borrow=True), self.dtype, ["C", "W"])
            self._part(whole)[...] = value
        self.variable.set_value(whole, borrow=True)

    @property
    def tensor(self) -> Tensor:
        """The value, in a graph."""
        return self.variable if self.offset is None else self._part(self.variable)

    def within(self, whole: Tensor, value: Tensor) -> Tensor:
        """An expression for the variable: `whole`, with `value` in this entry's place."""
        if self.offset is None:
            return value
        return whole[self.offset : self.offset + math.prod(self.shape)].set(value.ravel())

    def _part(self, whole: Any) -> Any:
        return whole[self.offset :][: math.prod(self.shape)].reshape(self.shape)


@dataclass(eq=False)
class InGenerator(Entry):
    """The state of a shared random generator, as JSON that is padded with spaces."""

    dtype: str = field(default="uint8", init=False)
    shape: Shape = field(default=(_GENERATOR_BYTES,), init=False)
    start: np.ndarray = field(init=False)
    variable: Any

    def __post_init__(self) -> None:
        self.start = self.read()

    def read(self) -> np.ndarray:
        state = self.variable.get_value(borrow=True).bit_generator.state
        text = json.dumps(state, default=np.ndarray.tolist).ljust(_GENERATOR_BYTES)
        return np.frombuffer(text.encode(), "uint8")

    def write(self, value: np.ndarray) -> None:
        self.variable.get_value(borrow=True).bit_generator.state = json.loads(value.tobytes())


def described(slot: Slot) -> tuple[str, str | None, str, Shape, np.ndarray]:
    """The fields of the slot's `Entry`."""
    start = slot.start
    if start.size and not any(start.strides):  # One number, which pickle would write out in full.
        start = np.array(start.flat[0])
    label = None if slot.param is None else slot.param.label
    return slot.name, label, start.dtype.name, slot.start.shape, start
