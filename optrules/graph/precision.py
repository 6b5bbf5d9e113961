"""Keeps float32 mathematics in float32, and lands a step exactly where it was aimed.

Scalars are computed in float64, and PyTensor would promote every float32 tensor they touch.
`settle` rebuilds an expression so that they adapt to the tensor, as Python numbers do in NumPy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, SpecifyShape
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type import TensorType

from optrules.graph import Tensor
from optrules.graph.step_number import StepNumber
from optrules.graph.tracing_flags import tracing_flags

# Rules reuse subexpressions, so each is settled once in a trace.
_settled: ContextVar[dict[Tensor, Tensor]] = ContextVar("settled")


@contextmanager
def wide_literals() -> Iterator[None]:
    """Build a step's graph inside this. Python numbers are float64, whatever `floatX` is."""
    token = _settled.set(_settled.get({}))
    try:
        with tracing_flags():
            yield
    finally:
        _settled.reset(token)


def as_given(value: Tensor) -> Tensor:
    """Tell `settle` to leave `value`, and the graph behind it, alone."""
    _settled.get({})[value] = value
    return value


def as_update(variable: Tensor, value: Tensor) -> Tensor:
    """PyTensor refuses an update that is known to have length 1 where its variable is not."""
    if getattr(value, "broadcastable", None) == getattr(variable, "broadcastable", None):
        return value
    return loosened(value, variable.type)


def loosened(value: Tensor, kind: TensorType) -> Tensor:
    """`value` with a type that knows less of its shape. No Op does that, so the node is by hand."""
    node = SpecifyShape().make_node(value, *value.type.shape)
    return Apply(node.op, node.inputs, [kind()]).outputs[0]


def settle(value: Tensor) -> Tensor:
    """`value` with its final dtype: each scalar in it is narrowed to the tensor that it meets.

    Steps and slots are settled for you. Call this before you read a `dtype`, or before you hand a
    value to an Op that keeps the dtype of its input.
    """
    known, pending = _settled.get({}), [value]
    while pending:
        top = pending[-1]
        if top.owner is None or top in known:
            pending.pop()
        elif waiting := [x for x in top.owner.inputs if x.owner and x not in known]:
            pending += waiting
        else:
            inputs = [known.get(x, x) for x in top.owner.inputs]
            for old, new in zip(top.owner.outputs, _rebuild(top.owner, inputs), strict=True):
                known[old] = known[new] = new
    return known.get(value, value)


def operands(value: Tensor, operation: type) -> list[Tensor]:
    """The inputs of `value` if the given scalar operation made it, or else an empty list."""
    node = value.owner
    if node and isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, operation):
        return list(node.inputs)
    return []


def scalar_behind(value: Tensor) -> Tensor | None:
    """The scalar that `value` is, or that it broadcasts."""
    while value.ndim and value.owner and isinstance(value.owner.op, DimShuffle):
        value = value.owner.inputs[0]
    return None if value.ndim else value


def _rebuild(node: Apply, inputs: list[Tensor]) -> list[Tensor]:
    op = node.op
    if isinstance(node.outputs[0], StepNumber):
        return inputs
    for simplify in (_fold_shape, _inner_product):
        if (simpler := simplify(node, inputs)) is not None:
            return [simpler]
    if isinstance(op, Elemwise):
        if isinstance(op.scalar_op, ps.Add) and len(inputs) == 2:
            landing = _landing(inputs[0], inputs[1], {})
            if landing is not None and landing.type.shape == node.out.type.shape:
                return [landing]
        inputs = _typed_operands(op, inputs, node.out.dtype)
    elif not isinstance(getattr(op, "core_op", op), DimShuffle | CAReduce | Dot):
        # Other Ops may have been built for their inputs' dtypes.
        inputs = [
            new if new is old else new.astype(old.dtype)
            for old, new in zip(node.inputs, inputs, strict=True)
        ]
    unchanged = all(old is new for old, new in zip(node.inputs, inputs, strict=True))
    return list((node if unchanged else op.make_node(*inputs)).outputs)


def _fold_shape(node: Apply, inputs: list[Tensor]) -> Tensor | None:
    """Turn `x.shape[0]` or `x.size` into a number, so that `x.mean()` can fuse."""
    if isinstance(node.op, Shape) and None not in inputs[0].type.shape:
        return pt.constant(np.array(inputs[0].type.shape, "int64"))
    if (
        isinstance(node.op, Subtensor | CAReduce | Elemwise)
        and all(isinstance(x, Constant) for x in inputs)
        and any(old is not new for old, new in zip(node.inputs, inputs, strict=True))
    ):
        result: list[list[np.ndarray | None]] = [[None]]
        node.op.perform(node, [x.data for x in inputs], result)
        return pt.constant(np.asarray(result[0][0], node.out.dtype))
    return None


def _inner_product(node: Apply, inputs: list[Tensor]) -> Tensor | None:
    """Write a product of two flattened tensors, as in `pt.linalg.norm`, as a sum that can fuse."""
    if not isinstance(getattr(node.op, "core_op", node.op), Dot) or set(node.out.type.shape) - {1}:
        return None
    left, right = map(_unflattened, inputs)
    if left.type.shape != right.type.shape or (left is not right and None in left.type.shape):
        return None
    return pt.shape_padleft((left * right).sum(), node.out.ndim)


def _unflattened(value: Tensor) -> Tensor:
    """The tensor that `value` shows in another shape, with its elements in the same order."""
    while value.owner:
        op, source = value.owner.op, value.owner.inputs[0]
        is_flat = sum(n != 1 for n in source.type.shape) <= 1
        # JoinDims is only in newer PyTensor.
        if type(op).__name__ in ("Reshape", "JoinDims") or (isinstance(op, DimShuffle) and is_flat):
            value = source
        else:
            break
    return value


def _landing(start: Tensor, step: Tensor, known: dict[Tensor, Tensor | None]) -> Tensor | None:
    """The exact value of `start + step`, if the step says where it leads."""
    if step in known:
        return known[step]
    if (difference := operands(step, ps.Sub)) and difference[1] is start:
        return difference[0]
    if (zeros := operands(step, ps.Second)) and zeros[0] is start:
        fill = scalar_behind(zeros[1])
        return start if isinstance(fill, Constant) and fill.data == 0 else None
    if choice := operands(step, ps.Switch):
        condition, *steps = choice
        landings = [_landing(start, each, known) for each in steps]
        if any(each is not None for each in landings):
            ends = [start + s if end is None else end for s, end in zip(steps, landings)]  # noqa: B905
            known[step] = settle(pt.switch(condition, *ends))
    return known.setdefault(step, None)


def _typed_operands(op: Elemwise, inputs: list[Tensor], result: str) -> list[Tensor]:
    untouched = 1 if isinstance(op.scalar_op, ps.Switch | ps.Second) else 0
    values = inputs[untouched:]
    if {x.dtype for x in values if not _is_weak(x)} == {"float32"}:
        values = [_as_float32(x) for x in values]
    elif isinstance(op.scalar_op, ps.Pow) and "int" in result:
        values = [x.astype("float64") for x in values]  # Or else 10**-k would be 0.
    elif result.startswith("float") and not isinstance(op.scalar_op, ps.Cast):
        # How integers promote depends on flags that may differ when the graph is compiled.
        values = [x.astype(result) if "int" in x.dtype else x for x in values]
    return inputs[:untouched] + values


def _is_weak(value: Tensor) -> bool:
    """Whether `value` takes its precision from the tensors it meets."""
    if not value.dtype.startswith("float") or scalar_behind(value) is not None:
        return True
    # The values of `switch(mask, 1.2, 0.5)` and `0.1 * mask` still come from scalars.
    parts = operands(value, ps.Switch)[1:] or operands(value, ps.Mul)
    return value.dtype == "float64" and bool(parts) and all(map(_is_weak, parts))


def _as_float32(value: Tensor) -> Tensor:
    if value.dtype == "float32":
        return value
    if (scalar := scalar_behind(value)) is not None:
        return scalar.astype("float32")
    if choice := operands(value, ps.Switch):
        return pt.switch(choice[0], *map(_as_float32, choice[1:]))
    if factors := operands(value, ps.Mul) if value.dtype == "float64" else []:
        return pt.mul(*map(_as_float32, factors))
    return value.astype("float32")
