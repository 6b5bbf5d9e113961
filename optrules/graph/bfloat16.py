"""bfloat16, which neither NumPy nor PyTensor has. Its bits are held as int16.

Rounding adds 16 random bits below those that are kept, so that it is right on average. They are a
hash of the step count, a salt and the element's position. The kernels compute the same hash.
"""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Apply

from optrules.graph import Shape, Tensor
from optrules.graph.portable import JaxArray, NumPyOp

# Odd, with well-mixed bits: the fractions of the golden ratio and of √3. See also prelude.cuh.
SPREAD, MIX = 0x9E3779B9, 0xBB67AE85
# Anything larger is cut and not rounded, so that no finite value becomes infinite.
LARGEST = float.fromhex("0x1.fep127")
NAN = 0x7FC0


def widened(bits: np.ndarray) -> np.ndarray:
    """The float32 values of these bits. It is exact."""
    return (bits.astype("int32") << 16).view("float32")


def nearest(value: ArrayLike) -> np.ndarray:
    """The bits of the nearest bfloat16, with ties to even."""
    value = np.asarray(value, "float32")
    return _truncated(np, value, 0x7FFF + (value.view("uint32") >> 16 & 1))


def _truncated(xp: ModuleType, value: np.ndarray, added: np.ndarray) -> np.ndarray:
    kept = xp.add(value.view("uint32"), xp.where(abs(value) < LARGEST, added, np.uint32(0))) >> 16
    return xp.where(xp.isnan(value), np.uint32(NAN), kept).astype("int16")


def spread_bits(xp: ModuleType, size: int, count: np.ndarray, salt: np.ndarray) -> np.ndarray:
    """A uint32 for each position: a random start, plus multiples of the golden ratio."""
    count, salt = (xp.reshape(x, 1).astype("uint32") for x in (count, salt))
    key = _mixed(_mixed(count * np.uint32(SPREAD) + salt))
    return xp.arange(size, dtype="uint32") * np.uint32(SPREAD) + key


def noise_bits(xp: ModuleType, size: int, count: np.ndarray, salt: np.ndarray) -> np.ndarray:
    """The same, with no pattern among positions. The high bits are the best."""
    return _mixed(spread_bits(xp, size, count, salt))


def _mixed(x: np.ndarray) -> np.ndarray:
    return (x ^ x >> 15) * np.uint32(MIX)


class Conversion(NumPyOp):
    """`name` is that of the kernels' operation."""

    __props__: tuple[str, ...] = ()
    name: str
    dtype: str
    convert: Callable[..., np.ndarray]  # Takes NumPy or `jax.numpy`, and then the inputs.

    def result_shape(self, given: Shape) -> Shape:
        return given

    def make_node(self, value: Tensor, *others: Tensor) -> Apply:
        result = pt.tensor(dtype=self.dtype, shape=self.result_shape(value.type.shape))
        return Apply(self, [value, *others], [result])

    def in_numpy(self, *arrays: np.ndarray) -> np.ndarray:
        return np.asarray(self.convert(np, *map(np.asarray, arrays)), order="C")

    def in_jax(self, jax: ModuleType, *arrays: JaxArray) -> JaxArray:
        return self.convert(jax.numpy, *map(jax.numpy.asarray, arrays))


class FromBfloat16(Conversion):
    name, dtype = "from_bfloat16", "float32"

    @staticmethod
    def convert(xp: ModuleType, bits: np.ndarray) -> np.ndarray:
        return widened(bits)


class ToBfloat16(Conversion):
    """Takes float32 values, and then the step count and a salt as int32."""

    name, dtype = "to_bfloat16", "int16"

    @staticmethod
    def convert(
        xp: ModuleType, value: np.ndarray, count: np.ndarray, salt: np.ndarray
    ) -> np.ndarray:
        noise = noise_bits(xp, value.size, count, salt) >> 16
        return _truncated(xp, value, noise.reshape(value.shape))
