"""A slot, which is one named piece of state, and the cells that hold it."""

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
    dtype: str  # What its bits mean, which may be a dtype that NumPy lacks.
    region: Region
    old: Tensor
    new: Tensor


@dataclass(eq=False)
class Slot:
    """State of one parameter or of the whole model. `old` and `new` are as its layer sees them."""

    name: str
    param: Parameter | None
    start: np.ndarray
    cells: dict[str, Cell]
    storage: Storage
    role: SlotRole | None = None
    scales_rate: bool = False

    def __post_init__(self) -> None:
        rows, codec = self.storage
        self._held = {key: rows.of(x.old) if rows else x.old for key, x in self.cells.items()}
        value = codec.load(self._held, self.start.shape)
        self.old = self.new = as_given(value.astype(self.start.dtype.name))

    def assign(self, value: Value) -> None:
        self.new = conformed(value, self.old, f"The value given to {self.name}")

    def close(self, when: Tensor | None, t: Tensor) -> None:
        """Store the new value on calls where the scalar `when` holds. `t` seeds any rounding."""
        if self.new is self.old:
            return
        rows, codec = self.storage
        for key, value in codec.store(self.new, t, zlib.crc32(self.name.encode()) >> 1).items():
            cell, held, value = self.cells[key], self._held[key], settle(value)
            if when is not None:
                value = conformed(pt.switch(when, value, held), held, self.name)
            cell.new = rows.into(cell.old, value) if rows else value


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
