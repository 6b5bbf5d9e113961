"""Runs a dataflow's kernels on XLA's own buffers. Importing this imports JAX."""

from collections.abc import Callable, Sequence
from functools import cache

import jax
from jax.experimental.buffer_callback import Buffer, ExecutionContext
from pytensor.graph.features import Feature
from pytensor.link.jax.dispatch import jax_funcify

from optrules.arrays.device_libraries import ThroughHost
from optrules.cuda import driver
from optrules.cuda.program import Program
from optrules.fusion.jax_step import OnBuffers, opaque_step
from optrules.gpu.step import CudaStep
from optrules.pickling import Stored
from optrules.plan.dataflow import Dataflow


class NeedsCuda(Stored, Feature):
    """Unpickling a function runs no rewrites, so this is what imports the module again."""


@jax_funcify.register(CudaStep)
def _jax_step(op: CudaStep, **_: object) -> Callable[..., object]:
    if (backend := jax.default_backend()) != "gpu":
        raise RuntimeError(
            f"gpu.fused needs a CUDA device, but JAX runs on {backend!r}. Install JAX's CUDA "
            "plugin, or call the rule itself, which runs on any device."
        )
    return opaque_step(op.flow, _on_cuda)


def _on_cuda(flow: Dataflow) -> OnBuffers:
    @cache
    def program(device: driver.Device) -> Program:
        with device.current():
            return Program(device, flow, {}, ThroughHost(device))

    # Compile now, since JAX would bury an error from the callback.
    program(driver.device(jax.local_devices()[0].local_hardware_id))

    def launch(context: ExecutionContext, buffers: Sequence[Buffer]) -> None:
        addresses = [x.__cuda_array_interface__["data"][0] for x in buffers]
        filled = [x for x, b in zip(addresses, flow.buffers, strict=True) if 0 not in b.shape]
        if filled:
            device = driver.home_of(filled[-1], "JAX's buffer")
            with device.current([context.stream]):
                program(device).run(addresses)

    return launch
