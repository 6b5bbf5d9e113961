"""Slots in 8 bits."""

import math
from collections.abc import Iterator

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

_SLAB = 512  # Blocks.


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
        values = np.empty(math.prod(shape), "float32")
        if held.shape != (size_of_blocks(values.size),):
            raise ValueError(f"8-bit state of shape {held.shape} is not for the shape {shape}.")
        for codes, scales in _slabs(values.size):
            values[codes] = from_blocks(np, np.r_[held[codes], held[scales]], values[codes].shape)
        return values.reshape(shape)

    def encoded(self, value: np.ndarray) -> np.ndarray:
        held, values = np.zeros(size_of_blocks(value.size), "int8"), value.reshape(-1)
        for codes, scales in _slabs(values.size):
            slab = to_blocks(np, values[codes].astype("float32"), np.array(HALF_A_LEVEL))
            held[codes], held[scales] = np.split(slab, [codes.stop - codes.start])
        return held

    def scale_bytes(self, entries: int) -> int:
        return 2 * -(-entries // BLOCK)


def _slabs(entries: int) -> Iterator[tuple[slice, slice]]:
    """Runs of codes, each with its scales. All at once, the work would take 36 bytes an entry."""
    blocks = -(-entries // BLOCK)
    for start in range(0, blocks, _SLAB):
        stop, scales = min(start + _SLAB, blocks), blocks * BLOCK
        yield slice(start * BLOCK, stop * BLOCK), slice(scales + 2 * start, scales + 2 * stop)
