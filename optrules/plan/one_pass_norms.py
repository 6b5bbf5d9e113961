"""Rewrites norms as sums that need one pass over memory."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from optrules.graph import Shape
from optrules.graph.norms import SAFE_RANGE
from optrules.plan.dataflow import Builder, Dataflow, Node, rebuilt


def with_norms_as_sums(flow: Dataflow) -> Dataflow:
    """Return the same dataflow with no "norm_root" or "norm_unit" node."""
    build = Builder()
    root_and_unit = cache(lambda args, shape: _norm(build, args, shape))

    def visit(node: Node) -> int:
        if node.op == "max" and (simpler := _peak(build, node)) is not None:
            return simpler
        if node.op not in ("norm_root", "norm_unit"):
            return build.add(node)
        part = root_and_unit(node.args, node.shape)[node.op == "norm_unit"]
        return build.cast(part, "float64", node.shape)

    return rebuilt(flow, build, visit)


def _peak(build: Builder, node: Node) -> int | None:
    """A kernel's maximum keeps NaN, so `peak` can make that infinity once, afterwards."""
    choice = build.nodes[node.args[0]]
    if choice.op != "switch" or not node.dtype.startswith("float"):
        return None
    condition, size, other = choice.args
    infinity = build.constant(np.inf, node.dtype)
    if other != infinity or build.nodes[condition][:2] != ("lt", (size, other)):
        return None
    top = build.reduce("max", size, node.shape)
    is_finite = build.elementwise("lt", "bool", top, infinity)
    return build.elementwise("switch", node.dtype, is_finite, top, infinity)


def _norm(build: Builder, tensors: Sequence[int], shape: Shape) -> tuple[int, int]:
    def number(value: float) -> int:
        return build.constant(value, "float64")

    def apply(op: str, *args: int) -> int:
        return build.elementwise(op, "bool" if op == "lt" else "float64", *args)

    def below(x: int, bound: float) -> int:
        """The entries of `x` that are under the bound, and zero for the rest and for NaN."""
        dtype = build.nodes[x].dtype
        keep = apply("lt", x, build.constant(bound, dtype))
        return build.elementwise("switch", dtype, keep, x, build.constant(0, dtype))

    def squares(values: Sequence[int]) -> int:
        sums = [build.reduce("sum", apply("sqr", x), shape) for x in values]
        return sums[0] if len(sums) == 1 else build.reduce("sum", build.stack(sums, "float64"))

    dtypes = [np.result_type("float32", build.nodes[x].dtype).name for x in tensors]
    sizes = [
        build.cast(below(build.elementwise("abs", dtype, build.cast(x, dtype)), np.inf), "float64")
        for x, dtype in zip(tensors, dtypes, strict=True)
    ]
    ordinary = squares(sizes)
    if "float64" not in dtypes:  # Any float32 can be squared in float64.
        return apply("sqrt", ordinary), number(1)

    # Also sum the huge entries scaled down and the tiny ones scaled up (Blue, 1978). One of those
    # sums is used only when the ordinary one shows that no other entry matters.
    bound, rescale = SAFE_RANGE["float64"]
    huge = squares(
        [apply("mul", apply("sub", x, below(x, bound)), number(1 / rescale)) for x in sizes]
    )
    tiny = squares([apply("mul", below(x, 1 / bound), number(rescale)) for x in sizes])
    overflows = apply("lt", number(2.0**950), ordinary)
    underflows = apply("lt", ordinary, number(2.0**-950))

    def choose(if_huge: int, if_tiny: int, otherwise: int) -> int:
        return apply("switch", overflows, if_huge, apply("switch", underflows, if_tiny, otherwise))

    unit = choose(number(rescale), number(1 / rescale), number(1))
    return apply("sqrt", choose(huge, tiny, ordinary)), unit
