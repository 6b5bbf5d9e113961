"""What an optimizer needs of a back end, whatever the device."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from optrules.arrays.views import View
from optrules.cuda.driver import MemoryBlock as MemoryBlock
from optrules.graph import Shape
from optrules.plan.dataflow import Dataflow
from optrules.plan.loops import Layouts

# Takes the buffers' addresses, and the bytes for the block that `follow` gave.
Run = Callable[[np.ndarray, bytes], None]


class Memory(Protocol):
    """Call its methods inside `with memory.current():`."""

    def current(self, streams: Iterable[int | None] = ()) -> AbstractContextManager[None]: ...
    def allocate(self, size: int) -> MemoryBlock: ...
    def upload(self, address: int, array: np.ndarray) -> None: ...
    def download(self, address: int, shape: Shape, dtype: str) -> np.ndarray: ...
    def hold(self, arrays: list[object]) -> None: ...


class Backend(Protocol):
    memory: Memory

    def require_here(self, view: View) -> None:
        """Refuse an array that the kernels cannot reach."""

    def takes(self, kind: type) -> bool:
        """Whether arrays of this type need no call of `ready`."""

    def ready(self, value: object, dtype: str) -> object:
        """A gradient or a loss as an array that can be read. `dtype` is for plain numbers."""

    def follow(self, size: int) -> int:
        """The address of a block of `size` bytes, which each run sets. Call it once."""

    def program(self, flow: Dataflow, layouts: Layouts) -> Run: ...

    def check(self, wait: bool) -> None:
        """Raise the error of an earlier step, if there was one."""
