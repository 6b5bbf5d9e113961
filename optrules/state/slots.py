"""A slot, which is one named piece of state, and the cell that holds it."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pytensor.tensor as pt

from optrules.graph import Tensor
from optrules.graph.precision import as_given, settle
from optrules.plan.lifting import Region
from optrules.stacks.parameters import Parameter
from optrules.state.codecs import EXACT, Codec
from optrules.state.roles import SlotRole

Value = Tensor | np.ndarray | np.generic | float


class RowView(Protocol):
    """Shows some rows of a table as a small tensor."""

    def of(self, table: Tensor) -> Tensor: ...
    def into(self, table: Tensor, rows: Tensor) -> Tensor: ...


class Storage(NamedTuple):
    """How a layer holds a parameter's state, of which a step may visit only some `rows`."""

    rows: RowView | None = None
    codec: Codec = EXACT


@dataclass(eq=False)
class Cell:
    """One stored array. The step reads `old` from its region, and writes `new` there."""

    name: str
    param: Parameter | None
    start: np.ndarray
    codec: Codec
    region: Region
    old: Tensor
    new: Tensor


@dataclass(eq=False)
class Slot:
    """State of one parameter or of the whole model. `old` and `new` are as its layer sees them."""

    name: str
    param: Parameter | None
    start: np.ndarray
    cell: Cell
    rows: RowView | None
    role: SlotRole | None = None
    scales_rate: bool = False

    def __post_init__(self) -> None:
        self._held = self.rows.of(self.cell.old) if self.rows else self.cell.old
        value = self.cell.codec.load(self._held, self.start.shape)
        self.old = self.new = as_given(value.astype(self.start.dtype.name))

    def assign(self, value: Value) -> None:
        self.new = conformed(value, self.old, f"The value given to {self.name}")

    def close(self, when: Tensor | None, t: Tensor) -> None:
        """Store the new value on calls where the scalar `when` holds. `t` seeds any rounding."""
        if self.new is self.old:
            return
        cell, value = self.cell, self.new
        if cell.codec is not EXACT:
            salt = pt.constant(np.int32(zlib.crc32(self.name.encode()) >> 1))
            value = settle(cell.codec.store(value, t.astype("int32"), salt))
        if when is not None:
            value = conformed(pt.switch(when, value, self._held), self._held, self.name)
        cell.new = self.rows.into(cell.old, value) if self.rows else value


def conformed(value: Value, like: Tensor, what: str) -> Tensor:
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
