"""Slots in 8 bits."""

import numpy as np

from optrules.graph import Shape, Tensor
from optrules.graph.blocks import (
    BLOCK,
    HALF_A_LEVEL,
    FromBlocks,
    ToBlocks,
    from_blocks,
    size_of_blocks,
    to_blocks,
)
from optrules.state.codecs import Codec


class EightBits(Codec):
    """A byte for each entry, and two for each block of 128. `low_precision` has the details."""

    name, torch_dtype = "blocks", "int8"

    def first(self, start: np.ndarray) -> np.ndarray:
        if start.flat[:1].any():
            return self.encoded(start)
        return np.broadcast_to(np.int8(0), size_of_blocks(start.size))

    def load(self, held: Tensor, shape: Shape) -> Tensor:
        return FromBlocks(shape)(held)

    def store(self, value: Tensor, count: Tensor, salt: Tensor) -> Tensor:
        return ToBlocks()(value.astype("float32"), count, salt)

    def decoded(self, held: np.ndarray, shape: Shape) -> np.ndarray:
        return from_blocks(np, held, shape)

    def encoded(self, value: np.ndarray) -> np.ndarray:
        return to_blocks(np, np.asarray(value, "float32"), np.array(HALF_A_LEVEL))

    def scale_bytes(self, entries: int) -> int:
        return 2 * -(-entries // BLOCK)
