"""`gpu.fused`: an Op for the CUDA kernels, which only JAX mode can compile."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NoReturn

import pytensor.tensor as pt
from pytensor.compile.mode import get_mode, optdb
from pytensor.graph.basic import Apply
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.link.jax.linker import JAXLinker

from optrules.core.rules import Rule
from optrules.fusion.base import DataflowOp
from optrules.gpu.standalone import ALIGNMENT, printable
from optrules.graph.checks import checked
from optrules.plan.variants import FAULT, with_fault


def fused(rule: Rule[Any]) -> "Fused":
    """A rule whose updates run as CUDA kernels, in `pytensor.function(..., mode="JAX")`."""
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


class RequireJax(GraphRewriter):
    def add_requirements(self, fgraph: Any) -> None:
        # An error from `apply` would only be logged.
        if any(isinstance(node.op, CudaStep) for node in fgraph.apply_nodes):
            if not isinstance(get_mode(None).linker, JAXLinker):
                _refuse_mode()
            import_module("optrules.gpu.jax_entry").register(CudaStep)

    def apply(self, fgraph: Any) -> None:
        """Kernels cannot raise, so have them report a fault, and check that in the graph."""
        for node in [x for x in fgraph.apply_nodes if isinstance(x.op, CudaStep)]:
            if requirements := node.op.flow.requirements:
                no_fault = pt.constant(0, dtype=FAULT.dtype)
                step = CudaStep(with_fault(node.op.flow)).make_node(*node.inputs, no_fault)
                *outputs, fault = step.outputs
                for number, (_, error, message) in enumerate(requirements, 1):
                    outputs[0] = checked(outputs[0], pt.neq(fault, number), error, message)
                fgraph.replace_all(zip(node.outputs, outputs, strict=True), reason="optrules")


def _refuse_mode() -> NoReturn:
    raise ValueError(
        'The updates of gpu.fused need pytensor.function(..., mode="JAX") on a CUDA device. In '
        "other modes, call the rule itself to run on the CPU, or use gpu.Optimizer."
    )


optdb.register(
    "optrules_require_jax", RequireJax(), "fast_run", "fast_compile", "minimum_compile", position=-1
)
