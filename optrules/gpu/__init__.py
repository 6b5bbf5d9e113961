"""Rules as fused CUDA kernels. This imports without pycuda, a driver or a GPU."""

from optrules.gpu.driver import available
from optrules.gpu.jax_mode import fused
from optrules.gpu.optimizer import Optimizer
from optrules.gpu.printing import source

__all__ = ["Optimizer", "available", "fused", "source"]
