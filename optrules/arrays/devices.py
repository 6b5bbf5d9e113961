"""Picks the back end for some arrays."""

from collections.abc import Sequence

from optrules.arrays.backend import Backend
from optrules.arrays.on_cpu import Cpu
from optrules.arrays.on_cuda import Cuda
from optrules.arrays.views import is_on_device
from optrules.stacks.parameters import Parameter


def backend_for(
    params: list[Parameter], arrays: Sequence[object], requires_gpu: bool = False
) -> Backend:
    if requires_gpu or is_on_device(arrays[0]):
        return Cuda(arrays, [f"Parameter {p.label}" for p in params])
    return Cpu(arrays[0])
