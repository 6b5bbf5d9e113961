"""A GPU as torch's own operations use it: on the current stream, with torch's memory."""

import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from optrules.cuda.bindings import DEFAULT_STREAM, DirectBinding
from optrules.cuda.driver import Device

if TYPE_CHECKING:
    import torch


@dataclass(eq=False)
class _TensorBlock:
    address: int
    tensor: "torch.Tensor"


class TorchDevice(Device):
    def __init__(self, ordinal: int) -> None:
        self._torch, self._blocks = sys.modules["torch"], weakref.WeakSet[_TensorBlock]()
        super().__init__(ordinal, DirectBinding)

    @contextmanager
    def current(self, streams: Iterable[int | None] = ()) -> Iterator[None]:
        # torch's device comes first, since leaving it would change the context inside ours.
        with self._lock, self._torch.cuda.device(self.ordinal):
            if self._torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "A step cannot be captured in a CUDA graph, whose replays would miss new "
                    "options and a guard's errors. Call step() after each replay instead."
                )
            stream, last = self._torch.cuda.current_stream(), self._binding.stream
            self._binding.stream = stream.cuda_stream or DEFAULT_STREAM
            with super().current(streams):
                if self._binding.stream != last:
                    self._order(last, self._binding.stream)
                    for block in self._blocks:
                        block.tensor.record_stream(stream)
                yield

    def allocate(self, size: int) -> _TensorBlock:
        device = f"cuda:{self.ordinal}"
        tensor = self._torch.zeros(max(size, 1), dtype=self._torch.uint8, device=device)
        self._blocks.add(block := _TensorBlock(tensor.data_ptr(), tensor))
        return block


torch_device = cache(TorchDevice)
