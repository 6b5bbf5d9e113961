"""What happens to optrules' Ops when a function is compiled. Other graphs are left as they are."""

import gc
import sys
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from itertools import pairwise

import pytensor.tensor as pt
from pytensor.compile.mode import get_mode, optdb
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import (
    OpToRewriterTracker,
    graph_rewriter,
)
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import InconsistencyError
from pytensor.link.basic import JITLinker, Linker, PerformLinker
from pytensor.link.jax.linker import JAXLinker
from pytensor.link.numba.linker import NumbaLinker
from pytensor.tensor.shape import Shape_i

from optrules.fusion.atomic import StepsLast, merge_steps
from optrules.fusion.base import DataflowOp
from optrules.fusion.op import FusedStep, skip_numba_wrapper
from optrules.graph import Tensor
from optrules.graph.all_reduce import AllReduce
from optrules.graph.checks import Check, ShapeCheck, checked
from optrules.graph.overlaps import overlapping
from optrules.graph.portable import PortableOp
from optrules.graph.repeating import is_loop, rebuild_loops
from optrules.plan.replay import replay
from optrules.plan.variants import FAULT, with_fault

_OURS = (DataflowOp, Check, ShapeCheck, PortableOp)
EVERY_MODE = ("fast_run", "fast_compile", "minimum_compile")
_IN_PLACE_MODES = ("fast_run", "inplace")

_Change = Callable[[FunctionGraph, Linker], None]


def _rewrite(position: float, tags: tuple[str, ...]) -> Callable[[_Change], _Change]:
    def register(change: _Change) -> _Change:
        def apply(fgraph: FunctionGraph) -> None:
            if any(isinstance(node.op, _OURS) or is_loop(node.op) for node in fgraph.apply_nodes):
                change(fgraph, get_mode(None).linker)  # The default mode is this one just now.

        name = f"optrules{change.__name__}"
        optdb.register(name, graph_rewriter(apply), *tags, position=position)
        return change

    return register


@_rewrite(-0.5, EVERY_MODE)
def _unfuse(fgraph: FunctionGraph, linker: Linker) -> None:
    """Give each mode steps and loops in a form that it can run."""
    in_jax = None
    if isinstance(linker, JAXLinker):
        in_jax = import_module("optrules.fusion.in_jax")
        fgraph.attach_feature(in_jax.NeedsJax())
        rebuild_loops(fgraph, stop_early=False)  # It has no other kind.
    elif type(linker) is PerformLinker or not getattr(linker, "c_thunks", True):
        rebuild_loops(fgraph, in_python=True)
    if isinstance(linker, NumbaLinker):
        skip_numba_wrapper()
    elif isinstance(linker, JITLinker):
        for node in _nodes(fgraph, DataflowOp):
            is_native = in_jax and in_jax.runs_natively(node.op.flow)
            is_plain = isinstance(node.op, FusedStep) and not is_native
            new = replay(node.op.flow, node.inputs) if is_plain else _checked_outside(node)
            fgraph.replace_all(zip(node.outputs, new, strict=True), reason="optrules_unfuse")
        for node in reversed(_nodes(fgraph, ShapeCheck)):
            if node in fgraph.apply_nodes:
                fgraph.replace(node.outputs[0], node.inputs[0], reason="optrules_unfuse")


def _checked_outside(node: Apply) -> list[Tensor]:
    """A step inside XLA cannot raise, so have it report a fault, and check that in the graph."""
    if not (requirements := node.op.flow.requirements):
        return node.outputs
    reporting = type(node.op)(with_fault(node.op.flow))
    *outputs, fault = reporting.make_node(*node.inputs, pt.constant(0, dtype=FAULT.dtype)).outputs
    for number, (_, error, message) in enumerate(requirements, 1):
        outputs[0] = checked(outputs[0], pt.neq(fault, number), error, message)
    return outputs


@_rewrite(50.03, EVERY_MODE)
def _order_collectives(fgraph: FunctionGraph, linker: Linker) -> None:
    """PyTensor's own order depends on the outputs, which may differ between ranks."""
    nodes = sorted(_nodes(fgraph, AllReduce), key=lambda node: node.op.made_at)
    for first, second in pairwise(nodes):
        if set(second.outputs).isdisjoint(ancestors(first.inputs)):
            # It is always true, and it is too late now for PyTensor to notice.
            done = pt.ge(Shape_i(0)(first.outputs[0]), 0)
            fgraph.change_node_input(second, 0, done & second.inputs[0], check=False)


# Before PyTensor's own in-place rewrites, which would otherwise claim the parameters.
@_rewrite(50.05, _IN_PLACE_MODES)
def _in_place(fgraph: FunctionGraph, linker: Linker) -> None:
    """Let each step overwrite every input whose old value nothing else needs."""
    if not hasattr(fgraph, "destroy_handler"):
        return
    merge_steps(fgraph, _nodes(fgraph, FusedStep))
    for node in _nodes(fgraph, AllReduce):
        _replaced(fgraph, node, node.op.overwriting())
    shared = [x for x in fgraph.inputs if isinstance(x, SharedVariable)]
    pairs = overlapping([x.container.storage[0] for x in shared])
    aliased = {shared[i] for pair in pairs for i in pair}
    for node in _nodes(fgraph, FusedStep):
        # Usually all can be overwritten. If not, halving finds the few that cannot.
        groups = [[i for i in node.op.flow.written if node.inputs[i] not in aliased]]
        while groups:
            group = groups.pop()
            if (new := _replaced(fgraph, node, node.op.overwriting(group))) is not None:
                node = new
            elif half := len(group) // 2:
                groups += [group[half:], group[:half]]


@_rewrite(100.5, EVERY_MODE)
def _raise_before_writing(fgraph: FunctionGraph, linker: Linker) -> None:
    if isinstance(linker, JAXLinker):
        import_module("optrules.fusion.in_jax").raise_on_host(fgraph)
    elif hasattr(fgraph, "destroy_handler") and _nodes(fgraph, FusedStep):
        fgraph.attach_feature(StepsLast())


@_rewrite(1000, EVERY_MODE)
def _release_ops(fgraph: FunctionGraph, linker: Linker) -> None:
    """PyTensor's rewriters cache every Op that they see for good, and each run has its own."""
    for tracker in _trackers(len(sys.modules)):
        tracker.get_trackers.cache_clear()


@lru_cache(maxsize=1)
def _trackers(module_count: int) -> list[OpToRewriterTracker]:
    """No registry has them all. The lasting ones are made when a module is imported."""
    return [x for x in gc.get_referrers(OpToRewriterTracker) if type(x) is OpToRewriterTracker]


def _replaced(fgraph: FunctionGraph, node: Apply, op: Op) -> Apply | None:
    """The new node, or None if it would overwrite something that is still needed."""
    new = op.make_node(*node.inputs)
    try:
        pairs = list(zip(node.outputs, new.outputs, strict=True))
        fgraph.replace_all_validate(pairs, reason="optrules_in_place")
    except InconsistencyError:
        return None
    return new


def _nodes(fgraph: FunctionGraph, op_class: type) -> list[Apply]:
    if not any(isinstance(node.op, op_class) for node in fgraph.apply_nodes):
        return []
    return [node for node in fgraph.toposort() if isinstance(node.op, op_class)]
