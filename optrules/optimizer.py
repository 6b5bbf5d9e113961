"""`optrules.Optimizer`: the kernels for arrays of any kind."""

from typing import Any

from optrules.arrays.backend import Backend, Cpu
from optrules.arrays.optimizer import ArrayOptimizer
from optrules.arrays.views import is_on_device
from optrules.core.arguments import Parameter
from optrules.gpu.backend import Cuda


class Optimizer(ArrayOptimizer):
    """Runs `rule` on your own arrays, in place, with no PyTensor function.

    `params` is an array, an iterable of arrays, or a mapping from names to them. They are NumPy
    arrays, torch tensors or shared variables, which run on the CPU, or else device arrays, which
    run on their GPU. They may be float32, float64 or bfloat16, in any layout.

    `save`, `load`, `metrics` and `averaged` take it as they take updates.
    """

    def _choose_backend(self) -> Backend:
        return backend_for(self._params, self._arrays())


def backend_for(params: list[Parameter], arrays: list[Any]) -> Backend:
    if is_on_device(arrays[0]):
        return Cuda(arrays, [f"Parameter {p.label}" for p in params])
    return Cpu(arrays[0])
