"""How a slot's value is held in memory."""

from collections.abc import Mapping

import numpy as np

from optrules.graph import Shape, Tensor


class Codec:
    """Holds a value as one or more arrays, its cells. This one holds it as it is.

    Each mapping has the cells by suffix, which is added to the slot's name. `load` and `store` are
    part of the step, and `decoded` and `encoded` do the same on the host, for checkpoints.
    """

    def first_cells(self, start: np.ndarray) -> dict[str, np.ndarray]:
        """As `encoded`, but a `start` that repeats one number must not be written out in full."""
        return {"": start}

    def load(self, cells: Mapping[str, Tensor], shape: Shape) -> Tensor:
        return cells[""]

    def store(self, value: Tensor, t: Tensor, salt: int) -> dict[str, Tensor]:
        """Any rounding draws its noise from the step count `t` and the slot's `salt`."""
        return {"": value}

    def decoded(self, cells: Mapping[str, np.ndarray]) -> np.ndarray:
        return cells[""]

    def encoded(self, value: np.ndarray) -> dict[str, np.ndarray]:
        return {"": value}

    def dtype_of(self, cell: np.ndarray) -> str:
        """What a cell's bits are to a library that has more dtypes than NumPy."""
        return cell.dtype.name


EXACT = Codec()
