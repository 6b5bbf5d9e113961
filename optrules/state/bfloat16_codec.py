"""Slots in bfloat16."""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt

from optrules.graph import Shape, Tensor
from optrules.graph.bfloat16 import FromBfloat16, ToBfloat16, nearest, widened
from optrules.pickling import Stored
from optrules.state.codecs import Codec


class Bfloat16(Stored, Codec):
    """A step rounds stochastically, and a load from a checkpoint to the nearest."""

    def first_cells(self, start: np.ndarray) -> dict[str, np.ndarray]:
        return {"": np.broadcast_to(nearest(start.flat[:1].sum()), start.shape)}

    def load(self, cells: Mapping[str, Tensor], shape: Shape) -> Tensor:
        return FromBfloat16()(cells[""])

    def store(self, value: Tensor, t: Tensor, salt: int) -> dict[str, Tensor]:
        seeds = t.astype("int32"), pt.constant(np.int32(salt))
        return {"": ToBfloat16()(value.astype("float32"), *seeds)}

    def decoded(self, cells: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.asarray(widened(cells[""]))

    def encoded(self, value: np.ndarray) -> dict[str, np.ndarray]:
        return {"": nearest(value)}

    def dtype_of(self, cell: np.ndarray) -> str:
        return "bfloat16"


BFLOAT16 = Bfloat16()
