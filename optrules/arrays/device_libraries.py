"""The libraries that can make a step's calls, such as matrix products, on device memory."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from optrules.arrays.views import torch_tensor
from optrules.cuda.driver import Device
from optrules.graph import Shape
from optrules.plan.library import Library, interface

if TYPE_CHECKING:
    import cupy
    import torch


def library_of(array: object, device: Device) -> Library:
    if isinstance(array, torch_tensor()):
        return _TorchOnCuda(device)
    is_cupy = isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return _CuPy(device) if is_cupy else ThroughHost(device)


class ThroughHost(Library):
    """NumPy, on copies. It is for arrays whose own library has no matrix products."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def array(self, address: int, dtype: str, shape: Shape, strides: Sequence[int]) -> np.ndarray:
        reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        low = sum(x for x in reaches if x < 0)
        size = sum(map(abs, reaches)) + np.dtype(dtype).itemsize
        if 0 in shape:
            return np.empty(shape, dtype)
        span = self._device.download(address + low, (size,), "uint8")
        return np.ndarray(shape, dtype, span, -low, strides)

    def store(self, value: object, address: int, *form: Any) -> None:
        dtype, shape, _ = form  # A result is always in C order.
        self._device.upload(address, np.broadcast_to(np.asarray(value, dtype), shape))


class _TorchOnCuda(Library):
    def __init__(self, device: Device) -> None:
        self.xp, self._device = sys.modules["torch"], f"cuda:{device.ordinal}"

    def array(
        self, address: int, dtype: str, shape: Shape, strides: Sequence[int]
    ) -> "torch.Tensor":
        return self.xp.as_tensor(_described(address, dtype, shape, strides), device=self._device)

    @contextmanager
    def calling(self) -> Iterator[None]:
        with self.xp.autocast("cuda", enabled=False):
            yield


class _CuPy(Library):
    def __init__(self, device: Device) -> None:
        self.xp, self._ordinal = sys.modules["cupy"], device.ordinal

    def array(
        self, address: int, dtype: str, shape: Shape, strides: Sequence[int]
    ) -> "cupy.ndarray":
        return self.xp.asarray(_described(address, dtype, shape, strides))

    @contextmanager
    def calling(self) -> Iterator[None]:
        with self.xp.cuda.Device(self._ordinal), self.xp.cuda.Stream.null:
            yield


def _described(address: int, dtype: str, shape: Shape, strides: Sequence[int]) -> SimpleNamespace:
    return SimpleNamespace(__cuda_array_interface__=interface(address, dtype, shape, strides))
