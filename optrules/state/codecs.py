"""How a slot's value is held in memory."""

from typing import ClassVar

import numpy as np

from optrules.graph import Shape, Tensor


class Codec:
    """Holds a value as one array of any form. This one holds it as it is.

    `load` and `store` are part of the step. `decoded` and `encoded` do the same on the host, to
    load a checkpoint that has another codec. A checkpoint adds `name` to the slot's. torch's state
    dicts have no names, and tell codecs apart by `torch_dtype`.
    """

    name = torch_dtype = ""
    by_name: ClassVar[dict[str, type["Codec"]]] = {}

    def __init_subclass__(cls) -> None:
        taken = {x.torch_dtype for name, x in Codec.by_name.items() if name != cls.name}
        if not cls.name or cls.torch_dtype in {"", *taken}:
            raise TypeError(f"{cls.__name__} needs a name, and a torch_dtype that no codec has.")
        Codec.by_name[cls.name] = cls

    def first(self, start: np.ndarray) -> np.ndarray:
        """As `encoded`, for a `start` that repeats one number. Zeros should take no memory."""
        return start

    def zeros(self, shape: Shape) -> np.ndarray:
        return self.first(np.broadcast_to(np.float32(0), shape))

    def load(self, held: Tensor, shape: Shape) -> Tensor:
        return held

    def store(self, value: Tensor, count: Tensor, salt: Tensor) -> Tensor:
        """Any rounding draws its noise from the step count and the slot's salt, both int32."""
        return value

    def decoded(self, held: np.ndarray, shape: Shape) -> np.ndarray:
        return held

    def encoded(self, value: np.ndarray) -> np.ndarray:
        return value

    def scale_bytes(self, entries: int) -> int:
        """For a codec that changes the shape. Its array starts with a code for each entry, and
        ends with so many bytes that the entries share. Sharded state dicts keep the two apart.
        """
        return 0


EXACT = Codec()


def codec_named(name: str) -> Codec:
    return Codec.by_name[name]() if name else EXACT
