"""What happens to a `FusedStep` when a function is compiled."""

from typing import Any

from pytensor.compile.mode import get_mode, optdb
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.utils import InconsistencyError
from pytensor.link.basic import JITLinker, PerformLinker
from pytensor.link.jax.linker import JAXLinker
from pytensor.link.numba.linker import NumbaLinker

from optrules.fusion.op import FusedStep
from optrules.graph.all_reduce import reduce_in_jax
from optrules.graph.checks import ShapeCheck, keep_checks_in_jax
from optrules.graph.eigenbasis import find_eigenvectors_in_jax
from optrules.graph.noise import draw_in_jax
from optrules.graph.repeating import rebuild_loops
from optrules.plan.replay import replay


class Unfuse(GraphRewriter):
    """Gives JAX, PyTorch and MLX modes the plain graph, and each mode loops that suit it."""

    def apply(self, fgraph: Any) -> None:
        linker = get_mode(None).linker  # The mode being compiled for is the default just now.
        if isinstance(linker, JAXLinker):
            keep_checks_in_jax()
            draw_in_jax()
            reduce_in_jax()
            find_eigenvectors_in_jax()
            rebuild_loops(fgraph, stop_early=False)  # It has no other kind.
        elif type(linker) is PerformLinker or not getattr(linker, "c_thunks", True):
            rebuild_loops(fgraph, mode="FAST_COMPILE")  # Or else they would wait for a C compiler.
        if isinstance(linker, JITLinker) and not isinstance(linker, NumbaLinker):
            for node, op in _fused_steps(fgraph):
                plain = replay(op.flow, node.inputs)
                fgraph.replace_all(zip(node.outputs, plain, strict=True), reason="optrules_unfuse")
            for node in [x for x in fgraph.toposort() if isinstance(x.op, ShapeCheck)][::-1]:
                if node in fgraph.apply_nodes:
                    fgraph.replace(node.outputs[0], node.inputs[0], reason="optrules_unfuse")


class InPlace(GraphRewriter):
    """Lets a step overwrite every input whose old value nothing else needs."""

    def apply(self, fgraph: Any) -> None:
        if not hasattr(fgraph, "destroy_handler"):
            return
        for node, op in _fused_steps(fgraph):
            # Usually all can be overwritten. If not, halving finds the few that cannot.
            groups = [op.flow.written]
            while groups:
                group = groups.pop()
                wider = FusedStep(op.flow, op.in_place.union(group))
                candidate = wider.make_node(*node.inputs)
                try:
                    pairs = list(zip(node.outputs, candidate.outputs, strict=True))
                    fgraph.replace_all_validate(pairs, reason="optrules_in_place")
                    node, op = candidate, wider
                except InconsistencyError:
                    if half := len(group) // 2:
                        groups += [group[half:], group[:half]]


def _fused_steps(fgraph: FunctionGraph) -> list[tuple[Apply, FusedStep]]:
    if not any(isinstance(node.op, FusedStep) for node in fgraph.apply_nodes):
        return []
    return [(node, node.op) for node in fgraph.toposort() if isinstance(node.op, FusedStep)]


optdb.register(
    "optrules_unfuse", Unfuse(), "fast_run", "fast_compile", "minimum_compile", position=-0.5
)
# Before PyTensor's own in-place rewrites, which would otherwise claim the parameters.
optdb.register("optrules_in_place", InPlace(), "fast_run", "inplace", position=50.05)
