"""bfloat16, which neither NumPy nor PyTensor has. Its bits are held as int16.

Rounding adds 16 random bits below those that are kept, so that it is right on average. They are a
hash of the step count, a salt and the element's position. The kernels compute the same hash.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch import basic as numba_dispatch

from optrules.graph import Tensor
from optrules.graph.portable import PortableOp

# Odd, with well-mixed bits: the fractions of the golden ratio and of √3. See also prelude.cuh.
SPREAD, MIX = 0x9E3779B9, 0xBB67AE85
# Anything larger is cut and not rounded, so that no finite value becomes infinite.
LARGEST = float.fromhex("0x1.fep127")
NAN = 0x7FC0


def widened(bits: Any) -> Any:
    """The float32 values of these bits. It is exact."""
    return (bits.astype("int32") << 16).view("float32")


def nearest(value: Any) -> np.ndarray:
    """The bits of the nearest bfloat16, with ties to even."""
    value = np.asarray(value, "float32")
    return _truncated(np, value, 0x7FFF + (value.view("uint32") >> 16 & 1))


def _stochastic(xp: Any, value: Any, count: Any, salt: Any) -> Any:
    def mixed(x: Any) -> Any:
        return (x ^ x >> 15) * np.uint32(MIX)

    count, salt = (xp.reshape(x, 1).astype("uint32") for x in (count, salt))
    key = mixed(mixed(count * np.uint32(SPREAD) + salt))
    positions = xp.arange(value.size, dtype="uint32")
    noise = mixed(positions * np.uint32(SPREAD) + key) >> 16
    return _truncated(xp, value, noise.reshape(value.shape))


def _truncated(xp: Any, value: Any, added: Any) -> Any:
    kept = xp.add(value.view("uint32"), xp.where(abs(value) < LARGEST, added, np.uint32(0))) >> 16
    return xp.where(xp.isnan(value), np.uint32(NAN), kept).astype("int16")


class Conversion(PortableOp):
    """`name` is that of the kernels' operation."""

    __props__ = ()
    name: str
    dtype: str

    @staticmethod
    def convert(xp: Any, *arrays: Any) -> Any:
        raise NotImplementedError

    def make_node(self, value: Tensor, *others: Tensor) -> Apply:
        return Apply(self, [value, *others], [pt.tensor(dtype=self.dtype, shape=value.type.shape)])

    def infer_shape(self, *args: Any) -> list[Any]:
        return args[-1][:1]  # What comes before the shapes differs between PyTensor versions.

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        output_storage[0][0] = _in_numpy(self.convert, inputs)

    def in_jax(self, jax: Any, *arrays: Any) -> Any:
        return self.convert(jax.numpy, *map(jax.numpy.asarray, arrays))


class FromBfloat16(Conversion):
    name, dtype = "from_bfloat16", "float32"

    @staticmethod
    def convert(xp: Any, *arrays: Any) -> Any:
        return widened(*arrays)


class ToBfloat16(Conversion):
    """Takes float32 values, and then the step count and a salt as int32."""

    name, dtype = "to_bfloat16", "int16"

    @staticmethod
    def convert(xp: Any, *arrays: Any) -> Any:
        return _stochastic(xp, *arrays)


CONVERSIONS = {op.name: op for op in (FromBfloat16(), ToBfloat16())}


def _in_numpy(convert: Any, arrays: Sequence[Any]) -> np.ndarray:
    return np.asarray(convert(np, *map(np.asarray, arrays)), order="C")


@numba_dispatch.register_funcify_and_cache_key(Conversion)
def _numba_conversion(op: Conversion, node: Apply, **_: Any) -> tuple[Any, None]:
    convert = op.convert
    kind = numba.types.Array(numba.from_dtype(np.dtype(op.dtype)), node.outputs[0].ndim, "C")

    @numba.njit
    def converted(*arrays: Any) -> Any:
        with numba.objmode(result=kind):
            result = _in_numpy(convert, arrays)
        return result

    return converted, None
