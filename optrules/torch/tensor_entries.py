"""torch's tensors as the entries that checkpoints and metrics read and write."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from optrules.records.entries import Entry
from optrules.stacks.parameters import Parameter
from optrules.torch.dtensors import Gathered, LocalShard
from optrules.torch.local_tensors import Local


@dataclass(eq=False)
class InTensor(Entry):
    """`find(make)` gives the tensor, or None for state that is still at its start."""

    find: Callable[[bool], torch.Tensor | None]

    def read(self) -> np.ndarray:
        if (tensor := self.find(False)) is None:
            return np.full(self.shape, self.start, self.dtype)
        tensor, dtype = tensor.detach().cpu(), getattr(torch, self.dtype)
        return np.asarray(
            tensor.view(dtype) if _is_bits(tensor, dtype) else tensor.to(dtype), order="C"
        )

    def write(self, value: np.ndarray) -> None:
        if (tensor := self.find(value is not self.start)) is not None:
            write_to(tensor, value)


@dataclass(eq=False)
class OnAllRanks(InTensor):
    local: Local

    def write(self, value: np.ndarray) -> None:
        super().write(value)
        self.local.finish()


def parameter_entry(p: Parameter, local: Local | None) -> Entry:
    """A float that NumPy lacks shows as float32. Of a DTensor, it is this rank's part."""
    dtype = str(p.array.dtype).removeprefix("torch.")
    dtype = "float32" if dtype == "bfloat16" or dtype.startswith("float8") else dtype
    if isinstance(local, Gathered):
        return OnAllRanks(None, p.label, dtype, p.shape, None, lambda _: local.tensor(), local)
    if isinstance(local, LocalShard):
        return InTensor(None, p.label, dtype, local.param.shape, None, lambda _: local.tensor())
    return InTensor(None, p.label, dtype, p.shape, None, lambda _: p.array)


def _is_bits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether NumPy holds this float's bits in an integer."""
    return tensor.is_floating_point() and not dtype.is_floating_point


def write_to(tensor: torch.Tensor, value: np.ndarray) -> None:
    if value.size and not any(value.strides):
        value = value.flat[:1].reshape(())
    given = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    with torch.no_grad():
        tensor.copy_(given.view(tensor.dtype) if _is_bits(tensor, given.dtype) else given)
