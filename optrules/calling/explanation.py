"""`explain`: what a rule's step costs, read from its plan."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import ancestors

from optrules.calling.rules import Rule
from optrules.calling.stand_ins import sample_parameters
from optrules.defining.definition import AnyRule
from optrules.defining.presets import as_rule
from optrules.fusion.fuse import fuse, left_out
from optrules.fusion.op import FusedStep
from optrules.graph.blocks import size_of_blocks
from optrules.plan.stages import plan
from optrules.stacks.parameters import Arguments, labelled, shared_parameters
from optrules.stacks.stack import resolve, walk
from optrules.state.store import Store
from optrules.tracing.tracer import trace


@dataclass(frozen=True)
class Explanation:
    """What one step of a rule costs. Print it to read it.

    Attributes:
        rule: The rule's `repr`.
        passes: How many times the kernels go over the tensors.
        bytes_moved: What those passes read and write, for each element of the parameters.
        state_bytes: The state that is kept, for each element of the parameters.
        left_out: A sentence for each piece of work that is not in the kernels, with the reason.
    """

    rule: str
    passes: int
    bytes_moved: float
    state_bytes: float
    left_out: list[str]

    def __str__(self) -> str:
        lines = [
            f"passes over memory: {self.passes}",
            f"bytes moved for each parameter: {self.bytes_moved:g}",
            f"bytes of state for each parameter: {self.state_bytes:g}",
            "left out of the kernels:" + ("" if self.left_out else " nothing"),
            *(f"  {line}" for line in self.left_out),
        ]
        return "\n  ".join([self.rule, *lines])


def explain(rule: AnyRule, params: object = None) -> Explanation:
    """Say how many passes a step makes, how much state it keeps, and what is not in its kernels.

    The figures are for `params`, or else for float32 matrices of 300 × 100, with one vector if a
    selector is a predicate. Nothing is compiled.
    """
    rule = as_rule(rule)
    if not isinstance(rule, Rule) or not all(isinstance(x, Rule) for x in walk(rule)):
        raise TypeError(f"explain needs an optrules rule, such as clip(adam), not {rule!r}.")
    found = shared_parameters(
        labelled(sample_parameters(rule, "float32") if params is None else params)
    )
    variables = [p.variable for p in found]
    stack, store = resolve(rule, found), Store(FusedStep.alignment)
    loss = pt.add(*((x**2).sum() for x in variables))
    traced = trace(stack, Arguments(found, [2 * x for x in variables], loss), store)

    results = fuse(traced.writes, traced.regions, FusedStep).values()
    steps = {x.owner for x in ancestors(results) if x.owner and isinstance(x.owner.op, FusedStep)}
    shapes = {p.shape for p in stack.trained}
    moved: Counter[tuple[Apply, int]] = Counter()
    for node in steps:
        for number, loops in enumerate(plan(node.op.flow).stages):
            loops = [x for x in loops if not x.strides]
            for loop in (x for x in loops if any(x.shape[-len(s) :] == s for s in shapes if s)):
                uses = [x.args[0] for x in loop.kernel.instructions if x.op == "load"]
                uses += [x.operand for x in loop.kernel.outputs]
                places = [loop.operands[j] for j in uses if j not in loop.coded]
                moved[node, number] += (len(uses) - len(places)) * size_of_blocks(
                    math.prod(loop.shape)
                )
                moved[node, number] += sum(_bytes(x.shape, x.dtype) for x in places if x.shape)

    elements = max(1, sum(math.prod(p.shape) for p in stack.trained))
    state = sum(cell.start.nbytes for cell in store.cells if cell.start.ndim and cell.param)
    reasons = [f"{part}: {reason}." for part, reason in left_out(traced.parts, traced.regions)]
    if any(x.definition.needs_objective for x in walk(rule)):
        reasons.append("Each further evaluation of the loss: it is your own graph.")
    figures = round(moved.total() / elements, 1), round(state / elements, 1)
    return Explanation(repr(rule), len(moved), *figures, list(dict.fromkeys(reasons)))


def _bytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize
