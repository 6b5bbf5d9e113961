"""The Op for the CUDA kernels, which only JAX mode can run."""

from typing import NoReturn

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.op import OutputStorageType

from optrules.arrays.array_step import ALIGNMENT
from optrules.fusion.base import DataflowOp


class CudaStep(DataflowOp):
    alignment = ALIGNMENT

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: OutputStorageType) -> None:
        refuse_mode()


def refuse_mode() -> NoReturn:
    raise ValueError(
        'The updates of gpu.fused need pytensor.function(..., mode="JAX") on a CUDA device. In '
        "other modes, call the rule itself to run on the CPU, or use gpu.Optimizer."
    )
