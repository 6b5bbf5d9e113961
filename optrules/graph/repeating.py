"""Evaluates a graph again: once with other values, or in a loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.ops import view_op
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.scan.utils import until
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from optrules.graph import Tensor
from optrules.graph.precision import as_update

_LOOP = "optrules_loop"
_INHERITS_MODE = hasattr(Scan, "link_mode")


def substituted(
    outputs: Sequence[Tensor], values: Mapping[Tensor, Tensor], held: tuple[type, ...] = ()
) -> list[Tensor]:
    """The outputs with these values for some variables, and the same random draws.

    What an Op of a `held` class gave also stays as it was.
    """
    new = {x: as_update(x, value) for x, value in values.items()}
    for node in toposort(outputs, blockers=list(values)):
        if not isinstance(node.op, (RandomVariable, *held)) and new.keys() & node.inputs:
            clone = node.clone_with_new_inputs([new.get(x, x) for x in node.inputs])
            for old, cloned in zip(node.outputs, clone.outputs, strict=True):
                new.setdefault(old, cloned)
    return [new.get(x, x) for x in outputs]


def repeated(
    body: Callable[..., tuple[dict[str, Tensor], Tensor]], most: int, **start: object
) -> dict[str, Tensor]:
    """Call `body(**values)`, which gives new values and whether to stop, 1 to `most` times."""
    first = [pt.as_tensor_variable(x) for x in (*start.values(), np.False_)]
    carried = [x.type() for x in first]
    changes, stop = body(**dict(zip(start, carried, strict=False)))
    # Going round again after the stop changes nothing, for back ends that cannot leave early.
    results = [
        pt.switch(carried[-1], old, changes[name]).astype(old.dtype)
        for name, old in zip(start, carried, strict=False)
    ] + [carried[-1] | stop]
    outside = _unchanging(results, carried)

    def turn(*values: Tensor) -> tuple[list[Tensor], until]:
        new = substituted(results, dict(zip(carried + outside, values, strict=True)))
        return list(map(as_update, values, new)), until(new[-1])

    # Scan would advance a shared generator at each turn, but not a view of one.
    given = [view_op(x) if isinstance(x.type, RandomType) else x for x in outside]
    turns = pytensor.scan(
        turn, None, first, given, n_steps=most, name=_LOOP, strict=True, return_updates=False
    )
    return {name: values[-1] for name, values in zip(start, turns, strict=False)}


def _unchanging(results: list[Tensor], carried: list[Tensor]) -> list[Tensor]:
    """What the loop needs that can be computed once, before it."""
    changing, needed = set(carried), []
    for node in toposort(results):
        if changing.intersection(node.inputs):
            needed += [x for x in node.inputs if x not in changing]
            changing.update(node.outputs)

    def behind(x: Tensor) -> list[Tensor]:
        """Scan takes only tensors and generators, and not such things as a slice's bounds."""
        if x.owner and not isinstance(x.type, pt.TensorType | RandomType):
            return [each for operand in x.owner.inputs for each in behind(operand)]
        return [] if isinstance(x, Constant) else [x]

    return list(dict.fromkeys(each for x in needed for each in behind(x)))


def rebuild_loops(
    fgraph: FunctionGraph, *, stop_early: bool = True, in_python: bool = False
) -> None:
    """Change how the loops that `repeated` made will run."""
    for node in [x for x in fgraph.apply_nodes if is_loop(x.op)]:
        op = node.op
        body = op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph
        outputs = body.outputs if stop_early else body.outputs[:-1]
        # In older PyTensor, a loop's body is compiled to C unless it is given a mode.
        mode = {"mode": "FAST_COMPILE"} if in_python and not _INHERITS_MODE else {}
        loop = Scan(body.inputs, outputs, replace(op.info, as_while=stop_early), **mode)
        pairs = zip(node.outputs, loop.make_node(*node.inputs).outputs, strict=True)
        fgraph.replace_all(pairs, reason="optrules_loops")


def is_loop(op: Op) -> bool:
    return isinstance(op, Scan) and op.name == _LOOP
