"""The Op for the CUDA kernels, which JAX mode uses by itself, and which `gpu.fused` insists on."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NoReturn

from pytensor.compile.mode import get_mode, optdb
from pytensor.graph.basic import Apply
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.link.jax.linker import JAXLinker

from optrules.arrays.standalone import ALIGNMENT, printable
from optrules.core.rules import Rule
from optrules.fusion.base import DataflowOp
from optrules.fusion.fuse import fuse
from optrules.fusion.op import FusedStep
from optrules.gpu import driver
from optrules.graph import Tensor
from optrules.plan.replay import replayed_step


def fused(rule: Rule[Any]) -> "Fused":
    """A rule whose updates run as CUDA kernels in JAX mode, or else raise.

    The rule itself also uses the kernels there if it can, but falls back on a plain graph.
    """
    return Fused(printable(rule))


@dataclass(frozen=True)
class Fused:
    """It is called as the rule is."""

    _on_gpu: Rule[Any]

    def __call__(
        self, loss_or_grads: Any = None, params: Any = None, *args: Any, **options: Any
    ) -> Any:
        result = self._on_gpu._call(CudaStep, loss_or_grads, params, args, options)
        return Fused(result) if isinstance(result, Rule) else result

    def __repr__(self) -> str:
        return f"gpu.fused({self._on_gpu!r})"


class CudaStep(DataflowOp):
    alignment = ALIGNMENT

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        _refuse_mode()


class UseCuda(GraphRewriter):
    def add_requirements(self, fgraph: Any) -> None:
        # An error from `apply` would only be logged.
        if any(isinstance(node.op, CudaStep) for node in fgraph.apply_nodes):
            if not isinstance(get_mode(None).linker, JAXLinker):
                _refuse_mode()
            fgraph.attach_feature(import_module("optrules.gpu.jax_entry").NeedsCuda())

    def apply(self, fgraph: Any) -> None:
        steps = [node for node in fgraph.apply_nodes if isinstance(node.op, FusedStep)]
        if steps and _is_jax_on_cuda():
            fgraph.attach_feature(import_module("optrules.gpu.jax_entry").NeedsCuda())
            for node in steps:
                fgraph.replace_all(
                    zip(node.outputs, _on_cuda(node), strict=True), reason="optrules"
                )


def _is_jax_on_cuda() -> bool:
    is_jax = isinstance(get_mode(None).linker, JAXLinker)
    return is_jax and import_module("jax").default_backend() == "gpu" and driver.available()


def _on_cuda(node: Any) -> list[Tensor]:
    flow = node.op.flow
    if all(x.op != "call" for x in flow.nodes):
        return CudaStep(flow).make_node(*node.inputs).outputs
    # JAX cannot be called from inside its own callback, so cut the step where it is needed.
    results = fuse(*replayed_step(flow, node.inputs), CudaStep)
    return [results[node.inputs[i]] for i in flow.written]


def _refuse_mode() -> NoReturn:
    raise ValueError(
        'The updates of gpu.fused need pytensor.function(..., mode="JAX") on a CUDA device. In '
        "other modes, call the rule itself to run on the CPU, or use gpu.Optimizer."
    )


optdb.register(
    "optrules_use_cuda", UseCuda(), "fast_run", "fast_compile", "minimum_compile", position=-1
)
