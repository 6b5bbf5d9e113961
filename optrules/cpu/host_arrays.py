"""NumPy and torch, on main memory that is known only by its address."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from optrules.graph import Shape
from optrules.plan.library import Library, interface


def array_at(address: int, dtype: str, shape: Shape, strides: Sequence[int] | None) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, dtype)
    described = interface(address, dtype, shape, strides)
    return np.asarray(SimpleNamespace(__array_interface__=described))


class NumPy(Library):
    def array(self, address: int, dtype: str, shape: Shape, strides: Sequence[int]) -> np.ndarray:
        return array_at(address, dtype, shape, strides)


class TorchOnHost(Library):
    """Its threads are the model's own, so they do not fight those of a second BLAS."""

    def __init__(self) -> None:
        self.xp = sys.modules["torch"]

    def array(self, address: int, dtype: str, shape: Shape, strides: Sequence[int]) -> Any:
        found = array_at(address, dtype, shape, strides)
        return self.xp.from_numpy(found.copy() if min(strides, default=0) < 0 else found)

    @contextmanager
    def calling(self) -> Iterator[None]:
        with self.xp.autocast("cpu", enabled=False):
            yield
