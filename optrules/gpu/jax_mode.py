"""Has JAX mode use the CUDA kernels where it can. `gpu.fused` insists on them."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from pytensor.compile.mode import get_mode, optdb
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.link.jax.linker import JAXLinker

from optrules.arrays.array_step import printable
from optrules.calling.rules import Rule
from optrules.cuda import driver
from optrules.fusion.fuse import fuse
from optrules.fusion.op import FusedStep
from optrules.fusion.rewrites import EVERY_MODE
from optrules.gpu.step import CudaStep, refuse_mode
from optrules.graph import Tensor
from optrules.pickling import Stored
from optrules.plan.replay import replayed_step


def fused(rule: Rule[Any]) -> "Fused":
    """A rule whose updates run as CUDA kernels in JAX mode, or else raise.

    The rule itself also uses the kernels there if it can, but falls back on a plain graph.
    """
    return Fused(printable(rule))


@dataclass(frozen=True)
class Fused(Stored):
    """It is called as the rule is."""

    rule_on_gpu: Rule[Any]

    def __call__(
        self, loss_or_grads: Any = None, params: Any = None, *args: Any, **options: Any
    ) -> Any:
        result = self.rule_on_gpu.call_with(CudaStep, loss_or_grads, params, args, options)
        return Fused(result) if isinstance(result, Rule) else result

    def __setstate__(self, fields: dict[str, object]) -> None:
        (vars(self)["rule_on_gpu"],) = fields.values()  # Older pickles have another name for it.

    def __repr__(self) -> str:
        return f"gpu.fused({self.rule_on_gpu!r})"


def _require_jax(fgraph: FunctionGraph) -> None:
    """It is the rewrite's requirement, since an error from a rewrite would only be logged."""
    if any(isinstance(node.op, CudaStep) for node in fgraph.apply_nodes):
        if not isinstance(get_mode(None).linker, JAXLinker):
            refuse_mode()
        fgraph.attach_feature(import_module("optrules.gpu.jax_entry").NeedsCuda())


def _use_cuda(fgraph: FunctionGraph) -> None:
    steps = [node for node in fgraph.apply_nodes if isinstance(node.op, FusedStep)]
    if steps and _is_jax_on_cuda():
        fgraph.attach_feature(import_module("optrules.gpu.jax_entry").NeedsCuda())
        for node in steps:
            fgraph.replace_all(zip(node.outputs, _on_cuda(node), strict=True), reason="optrules")


def _is_jax_on_cuda() -> bool:
    is_jax = isinstance(get_mode(None).linker, JAXLinker)
    return is_jax and import_module("jax").default_backend() == "gpu" and driver.available()


def _on_cuda(node: Apply) -> list[Tensor]:
    flow = node.op.flow
    if all(x.op != "call" for x in flow.nodes):
        return CudaStep(flow).make_node(*node.inputs).outputs
    # JAX cannot be called from inside its own callback, so cut the step where it is needed.
    results = fuse(*replayed_step(flow, node.inputs), CudaStep)
    return [results[node.inputs[i]] for i in flow.written]


_rewriter = graph_rewriter(_use_cuda)
_rewriter.requirements = [_require_jax]
optdb.register("optrules_use_cuda", _rewriter, *EVERY_MODE, position=-1)
