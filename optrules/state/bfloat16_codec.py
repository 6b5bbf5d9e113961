"""Slots in bfloat16."""

import numpy as np

from optrules.graph import Shape, Tensor
from optrules.graph.bfloat16 import FromBfloat16, ToBfloat16, nearest, widened
from optrules.state.codecs import Codec


class Bfloat16(Codec):
    """A step rounds stochastically, and a load from a checkpoint to the nearest."""

    name = torch_dtype = "bfloat16"

    def first(self, start: np.ndarray) -> np.ndarray:
        return np.broadcast_to(nearest(start.flat[:1].sum()), start.shape)

    def load(self, held: Tensor, shape: Shape) -> Tensor:
        return FromBfloat16()(held)

    def store(self, value: Tensor, count: Tensor, salt: Tensor) -> Tensor:
        return ToBfloat16()(value.astype("float32"), count, salt)

    def decoded(self, held: np.ndarray, shape: Shape) -> np.ndarray:
        return np.asarray(widened(held))

    def encoded(self, value: np.ndarray) -> np.ndarray:
        return nearest(value)


BFLOAT16 = Bfloat16()
