"""Floats in 8 bits, with a scale for each block of 128 entries in C order.

A *level* is a float32's size, cut to its exponent and three more bits, so neighbouring levels are 7
to 12% apart. A block's scale is the level just below its lowest, and an entry's code counts up from
there. Code 0 is zero. If any entry is negative, the codes have a sign and cover a range of 2^16.
Otherwise they cover 2^32, as a second moment needs, and nothing positive becomes zero.

The array holds the codes, padded to whole blocks, and then two bytes for each block: twice its
scale, plus 1 if it has signs. cpu/block_coding.py and cuda/prelude.cuh compute the same bits.
"""

import math
from types import ModuleType

import numpy as np

from optrules.graph import Shape
from optrules.graph.bfloat16 import Conversion, spread_bits

BLOCK = 128
CUT = 20  # The bits that a level leaves out.
HALF_A_LEVEL = 1 << CUT - 1
TOP_LEVEL = 0x7F7  # The highest that is finite. Anything larger, and NaN, is held as this.


def size_of_blocks(entries: int) -> int:
    return max(1, -(-entries // BLOCK)) * (BLOCK + 2)


def from_blocks(xp: ModuleType, held: np.ndarray, shape: Shape) -> np.ndarray:
    count, held = held.size // (BLOCK + 2), held.view("uint8").astype("uint32")
    codes, ends = held[: count * BLOCK].reshape(count, BLOCK), held[count * BLOCK :]
    header = (ends[::2] + (ends[1::2] << 8))[:, None]
    signs = codes & (header & 1) << 7
    bits = (
        xp.where(codes == signs, np.uint32(0), (header >> 1) + codes - signs << CUT) | signs << 24
    )
    return bits.view("float32").reshape(-1)[: math.prod(shape)].reshape(shape)


def to_blocks(xp: ModuleType, value: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """`noise` has `CUT` random bits for each padded entry, or one number for all."""
    count = size_of_blocks(value.size) // (BLOCK + 2)
    bits = xp.pad(value.reshape(-1).view("uint32"), (0, count * BLOCK - value.size))
    bits = bits.reshape(count, BLOCK)
    noise = xp.broadcast_to(noise, count * BLOCK).reshape(bits.shape).astype("int32")
    sizes = xp.minimum(bits.view("int32") & 0x7FFFFFFF, TOP_LEVEL << CUT)
    signed = (bits > np.uint32(1 << 31)).any(axis=1, keepdims=True)
    top = sizes.max(axis=1, keepdims=True) + (1 << CUT) - 1 >> CUT
    scale = xp.maximum(top - xp.where(signed, 127, 255), 0).astype("int32")
    lowest = scale + 1 << CUT
    # Below the lowest level, a signed entry takes that level or zero, so as to be right on average.
    chance = noise.astype("float32") * np.float32(2.0**-CUT) * lowest.view("float32")
    least = xp.where(signed, sizes.view("float32") > chance, sizes > 0)
    codes = xp.where(sizes < lowest, least, (sizes + noise >> CUT) - scale)
    codes = codes | xp.where(signed & (codes > 0), bits.view("int32") >> 24 & 128, 0)
    header = 2 * scale + signed
    ends = xp.concatenate([header & 255, header >> 8], axis=1)
    return xp.concatenate([codes.reshape(-1), ends.reshape(-1)]).astype("uint8").view("int8")


class FromBlocks(Conversion):
    __props__ = ("shape",)
    name, dtype = "from_blocks", "float32"

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def result_shape(self, given: Shape) -> Shape:
        return self.shape

    def convert(self, xp: ModuleType, held: np.ndarray) -> np.ndarray:
        return from_blocks(xp, held, self.shape)


class ToBlocks(Conversion):
    """Takes float32 values, and then the step count and a salt as int32."""

    name, dtype = "to_blocks", "int8"

    def result_shape(self, given: Shape) -> Shape:
        return (size_of_blocks(math.prod(given)),)

    def convert(self, xp: ModuleType, value: np.ndarray, *seeds: np.ndarray) -> np.ndarray:
        padded = size_of_blocks(value.size) // (BLOCK + 2) * BLOCK
        return to_blocks(xp, value, spread_bits(xp, padded, *seeds) >> 32 - CUT)
