"""Runs a dataflow's kernels on XLA's own buffers. Importing this imports JAX."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from pytensor.link.jax.dispatch import jax_funcify

from optrules.gpu import driver
from optrules.gpu.program import Program
from optrules.graph.checks import Check, shape_message
from optrules.plan.dataflow import Dataflow
from optrules.plan.variants import FAULT, out_of_place, stored_as, with_fault


def register(op_class: type) -> None:
    jax_funcify.register(op_class, lambda op, **_: _step_function(op.flow))


def _step_function(flow: Dataflow) -> Callable[..., Any]:
    if (backend := jax.default_backend()) != "gpu":
        raise RuntimeError(
            f"gpu.fused needs a CUDA device, but JAX runs on {backend!r}. Install JAX's CUDA "
            "plugin, or call the rule itself, which JAX runs as a plain graph."
        )
    # Without jax_enable_x64, JAX holds 64-bit values in 32 bits.
    dtypes = [jax.dtypes.canonicalize_dtype(buffer.dtype).name for buffer in flow.buffers]
    # JAX mode never lets a function overwrite its inputs.
    held = out_of_place(with_fault(stored_as(flow, dtypes)))
    shapes = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in held.buffers[-len(held.written) :]]

    @cache
    def program(device: driver.Device) -> Program:
        with device.current():
            return Program(device, held, {})

    # Compile now, since JAX would bury an error from the callback.
    program(driver.device(jax.local_devices()[0].local_hardware_id))

    def launch(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        addresses = [x.__cuda_array_interface__["data"][0] for x in (*inputs, *outputs)]
        filled = [x for x, b in zip(addresses, held.buffers, strict=True) if 0 not in b.shape]
        if filled:
            device = driver.home_of(filled[-1], "JAX's buffer")
            with device.current([context.stream]):
                program(device).run(addresses)

    def step(*values: Any) -> Any:
        inputs = [jnp.asarray(x, dtype) for x, dtype in zip(values, dtypes, strict=True)]
        for x, (_, shape, label) in zip(inputs, flow.buffers, strict=True):
            if x.shape != shape:
                raise ValueError(shape_message(label, shape, x.shape))
        if flow.requirements:  # Only in a function that an earlier release pickled.
            inputs.append(jnp.zeros(FAULT.shape, FAULT.dtype))
        outputs = buffer_callback(launch, shapes)(*inputs)
        if flow.requirements:
            fault = outputs.pop()
            for number, (_, error, message) in enumerate(flow.requirements, 1):
                Check(error, message).in_jax(jax, None, fault != number)
        return outputs if len(outputs) > 1 else outputs[0]

    return step
