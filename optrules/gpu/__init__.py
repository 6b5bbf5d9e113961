"""Rules as fused CUDA kernels. This imports without NVRTC, a driver or a GPU."""

from optrules.cuda.driver import available
from optrules.gpu.jax_mode import fused
from optrules.gpu.printing import source
from optrules.optimizer import Optimizer as _Optimizer

__all__ = ["Optimizer", "available", "fused", "source"]


class Optimizer(_Optimizer):
    """`optrules.Optimizer`, for a GPU only. Shared variables are copied there at each step."""

    requires_gpu = True
