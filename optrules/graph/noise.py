"""Normal noise that depends only on a key and a count, so that its state is a few integers."""

from types import ModuleType

import numpy as np
from pytensor.graph.basic import Apply

from optrules.graph import Tensor
from optrules.graph.array_functions import ArrayFunction
from optrules.graph.portable import JaxArray, NumPyOp


class Normal(NumPyOp):
    """Takes a key, a count and a tensor to match. Each `stream` is independent."""

    __props__ = ("stream",)

    def __init__(self, stream: int) -> None:
        self.stream = stream

    @property
    def array_function(self) -> ArrayFunction:
        return ArrayFunction(_drawn_on_the_host, (("stream", self.stream),), _normal_op)

    def __str__(self) -> str:
        return "a random draw"

    def make_node(self, key: Tensor, count: Tensor, like: Tensor) -> Apply:
        return Apply(self, [key, count, like], [like.type()])

    def in_numpy(self, key: np.ndarray, count: np.ndarray, like: np.ndarray) -> np.ndarray:
        generator = np.random.default_rng([*key.astype("uint32"), self.stream, int(count)])
        return generator.standard_normal(like.shape, like.dtype)

    def in_jax(self, jax: ModuleType, key: JaxArray, count: JaxArray, like: JaxArray) -> JaxArray:
        key = jax.random.wrap_key_data(key.astype("uint32"), impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, np.uint32(self.stream)), count)
        return jax.random.normal(key, like.shape, like.dtype)


def new_key(seed: int | None) -> np.ndarray:
    """A key for `normal`, to start a slot with. With no seed, it differs each time."""
    # 32 bits each, which JAX keeps even without jax_enable_x64.
    return np.random.SeedSequence(seed).generate_state(2).view("int32")


def normal(key: Tensor, count: Tensor, stream: int, like: Tensor) -> Tensor:
    """Standard normal noise like `like`. It is the same for the same key, count and stream."""
    return Normal(stream)(key, count, like)


def _normal_op(called: ArrayFunction, *_: object) -> Normal:
    return Normal(**dict(called.options))


def _drawn_on_the_host(
    xp: ModuleType, key: np.ndarray, count: np.ndarray, like: np.ndarray, stream: int
) -> np.ndarray:
    form = np.broadcast_to(np.zeros((), f"f{like.dtype.itemsize}"), like.shape)
    return xp.asarray(Normal(stream).in_numpy(np.array(key.tolist()), count, form))
