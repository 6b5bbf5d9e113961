"""Runs an optimizer's steps on the CPU."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from optrules.arrays.backend import Memory, Run
from optrules.arrays.views import View, is_on_device, torch_tensor
from optrules.cpu.allocator import keep_between_steps
from optrules.cpu.host_arrays import NumPy, TorchOnHost, array_at
from optrules.cpu.program import Program
from optrules.cpu.python_entry import native_step
from optrules.graph import Shape
from optrules.plan.dataflow import Dataflow
from optrules.plan.loops import Layouts


class _Allocation(NamedTuple):
    address: int
    array: np.ndarray


class MainMemory:
    def __init__(self) -> None:
        self._count = 0

    def current(self, streams: Iterable[int | None] = ()) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate(self, size: int) -> _Allocation:
        """Zeros. Each block starts elsewhere in its page, so that they share no cache sets."""
        self._count += 1
        array = np.zeros(size + 4096 if size > 2**16 else size, "uint8")
        shift = (5 * 64 * self._count - array.ctypes.data) % 4096 if size > 2**16 else 0
        return _Allocation(array.ctypes.data + shift, array)

    def upload(self, address: int, array: np.ndarray) -> None:
        array_at(address, array.dtype.name, array.shape, None)[...] = array

    def download(self, address: int, shape: Shape, dtype: str) -> np.ndarray:
        """The live memory."""
        return array_at(address, dtype, shape, None)

    def hold(self, arrays: list[object]) -> None:
        """A step is over when it returns, so nothing needs to be kept alive."""


class Cpu:
    """`like` is one of the parameters, whose library will do the matrix products."""

    def __init__(self, like: object) -> None:
        self.memory: Memory = MainMemory()
        self._library = TorchOnHost() if isinstance(like, torch_tensor()) else NumPy()

    def require_here(self, view: View) -> None:
        if view.on_device:
            raise TypeError(f"{view.label} is on a GPU, but the optimizer is on the CPU.")

    def takes(self, kind: type) -> bool:
        return issubclass(kind, (np.ndarray, torch_tensor()))

    def ready(self, value: object, dtype: str) -> object:
        if self.takes(type(value)) or is_on_device(value):
            return value
        array = np.asarray(value)
        is_plain = array.dtype.kind in "iuf" and not hasattr(value, "dtype")
        return array.astype(dtype) if is_plain else array

    def follow(self, size: int) -> int:
        self._followed = np.zeros(size, "uint8")
        return self._followed.ctypes.data

    def program(self, flow: Dataflow, layouts: Layouts) -> Run:
        program, followed = Program(flow, layouts, self._library), self._followed.data
        lengths = [length for buffer in flow.buffers for length in buffer.shape]
        words = np.array([0] * len(flow.buffers) + lengths, "int64")
        buffers, at = words[: len(flow.buffers)].data, words.ctypes.data
        keep_between_steps(program.scratch_size)

        def run(addresses: np.ndarray, data: bytes) -> None:
            buffers[:], followed[:] = addresses.data, data
            native_step()(program.address, at)

        return run

    def check(self, wait: bool) -> None:
        """A step raises its own error."""
