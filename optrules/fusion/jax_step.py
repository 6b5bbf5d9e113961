"""A fused step as one opaque call on XLA's buffers. Importing this imports JAX."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback
from pytensor.compile.mode import JAX
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify

from optrules.cpu.allocator import use_huge_pages
from optrules.cpu.program import program_for
from optrules.cpu.python_entry import run_at
from optrules.fusion.op import FusedStep
from optrules.graph.checks import Check, shape_message
from optrules.plan.dataflow import Dataflow
from optrules.plan.replay import replay
from optrules.plan.variants import FAULT, out_of_place, stored_as, with_fault

# Takes XLA's context, and the buffers in the dataflow's order.
OnBuffers = Callable[[ExecutionContext, Sequence[Buffer]], None]


def opaque_step(flow: Dataflow, prepare: Callable[[Dataflow], OnBuffers]) -> Callable[..., object]:
    """A JAX function of the dataflow's buffers. Its derivatives come from the plain graph."""
    # Without jax_enable_x64, JAX holds 64-bit values in 32 bits.
    dtypes = [jax.dtypes.canonicalize_dtype(buffer.dtype).name for buffer in flow.buffers]
    # JAX mode never lets a function overwrite its inputs.
    held = out_of_place(with_fault(stored_as(flow, dtypes)))
    shapes = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in held.buffers[-len(held.written) :]]
    launch, plain = prepare(held), cache(lambda: plain_step(flow))

    def on_buffers(context: ExecutionContext, outputs: Sequence[Buffer], *inputs: Buffer) -> None:
        launch(context, [*inputs, *outputs])

    @jax.custom_jvp
    def run(*inputs: jax.Array) -> list[jax.Array]:
        call = buffer_callback(on_buffers, shapes, vmap_method="sequential")
        if not flow.requirements:
            return call(*inputs)
        *outputs, fault = call(*inputs, jnp.zeros(FAULT.shape, FAULT.dtype))
        for number, (_, error, message) in enumerate(flow.requirements, 1):
            Check(error, message).in_jax(jax, None, fault != number)
        return outputs

    run.defjvp(lambda inputs, tangents: jax.jvp(plain(), inputs, tangents))

    def step(*values: jax.Array) -> jax.Array | list[jax.Array]:
        _forget_first_values(sys._getframe(1))
        inputs = [jnp.asarray(x, dtype) for x, dtype in zip(values, dtypes, strict=True)]
        for x, (_, shape, label) in zip(inputs, flow.buffers, strict=True):
            if x.shape != shape:
                raise ValueError(shape_message(label, shape, x.shape))
        outputs = run(*inputs)
        return outputs if len(outputs) > 1 else outputs[0]

    return step


def _forget_first_values(frame: FrameType) -> None:
    """PyTensor's generated function keeps a copy of each shared variable, which it never reads.

    They are globals that its arguments hide, and would be a third copy of the state.
    """
    code = frame.f_code
    if code.co_name == "jax_funcified_fgraph":
        for name in code.co_varnames[: code.co_argcount]:
            frame.f_globals.pop(name, None)


def plain_step(flow: Dataflow) -> Callable[..., list[jax.Array]]:
    inputs = [pt.tensor(dtype=buffer.dtype, shape=buffer.shape) for buffer in flow.buffers]
    graph = FunctionGraph(inputs, replay(flow, inputs))
    JAX.optimizer.rewrite(graph)
    function = jax_funcify(graph)
    return lambda *values: list(function(*values))


def _on_the_cpu(flow: Dataflow) -> OnBuffers:
    program = program_for(flow)
    lengths = [length for buffer in flow.buffers for length in buffer.shape]

    def launch(_: object, buffers: Sequence[Buffer]) -> None:
        arrays = [np.asarray(x) for x in buffers]
        addresses = [x.ctypes.data for x in arrays]
        # XLA allocates each result anew, and in a way that glibc could not reuse if it kept them.
        for i in flow.written:
            use_huge_pages(addresses[i], arrays[i].nbytes)
        run_at(program, addresses + lengths)

    return launch


@jax_funcify.register(FusedStep)
def _jax_step(op: FusedStep, **_: object) -> Callable[..., object]:
    if jax.default_backend() == "cpu":
        return opaque_step(op.flow, _on_the_cpu)
    plain = plain_step(op.flow)  # For a function that was compiled on a CPU, and then pickled.
    return plain if len(op.flow.written) > 1 else lambda *values: plain(*values)[0]
