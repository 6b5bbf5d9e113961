"""Reads the part of a PyTensor graph that kernels can express into a `Dataflow`."""

from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.type import DenseTensorType

from optrules.graph import Shape, Tensor
from optrules.graph.bfloat16 import Conversion
from optrules.graph.norms import NormOp
from optrules.plan.dataflow import (
    COMPARISONS,
    DTYPES,
    ELEMENTWISE,
    NO_PARAMETER,
    Buffer,
    Builder,
    Dataflow,
    Place,
    Requirement,
    Write,
    postorder,
    squeezed,
)

_ELEMENTWISE = {type(getattr(ps, name)): name for name in ELEMENTWISE}
_ELEMENTWISE |= dict.fromkeys([ps.Cast, ps.Identity, ps.Real, ps.Second], "cast")
_REDUCTIONS = {ps.Add: "sum", type(ps.maximum): "max", type(ps.minimum): "min"}
_BOOLEAN_REDUCTIONS = {ps.OR: "max", ps.AND: "min"}


# Classes of Op whose `array_function` a back end can call between its kernels.
Calls = tuple[type, ...]


class Region(NamedTuple):
    """Where a tensor lives: in all of `variable`, or `offset` elements into a packed one."""

    variable: Tensor
    shape: Shape
    owner: int | None = None
    label: str = "an input of the step"
    offset: int | None = None
    packed_shape: Shape | None = None  # Unless it is that of the shared variable's value.


def expressible(value: Tensor, calls: Calls = ()) -> bool:
    """Whether a dataflow can compute `value` from the inputs of its node."""
    if value.owner is None:
        return False
    op, inputs = value.owner.op, value.owner.inputs
    if isinstance(op, CheckAndRaise):
        return _is_sized(value) and all(_scalar_tensor(x) is not None for x in inputs[1:])
    if not _is_sized(value) or not all(map(_is_dense, inputs)):
        return False
    if isinstance(op, Elemwise):
        return type(op.scalar_op) in _ELEMENTWISE
    if not all(map(_is_sized, inputs)):
        return False
    if isinstance(op, calls):
        return value.owner.op.array_function.can_be_pickled
    if isinstance(op, DimShuffle):
        return list(op.shuffle) == sorted(op.shuffle)
    if isinstance(op, CAReduce):
        return _reduction_name(value) is not None
    return isinstance(op, MakeVector | NormOp | Conversion) and bool(inputs)


def why_not_expressible(value: Tensor, calls: Calls) -> str | None:
    if expressible(value, calls):
        return None
    op = value.owner.op
    if _is_dense(value) and not all(
        map(_is_sized, filter(_is_dense, [value, *value.owner.inputs]))
    ):
        return "it works on a tensor whose shape is known only when the step runs"
    if isinstance(op, Elemwise):
        return f"it uses {op}, which kernels do not have for {value.dtype}"
    if isinstance(op, calls):
        return f"it uses {op}, which must be defined at the top of a module, and is not"
    return (
        f"it uses {op}, which is neither per-element work nor a reduction. "
        "Hand such work to toolkit.with_arrays, or to toolkit.product"
    )


def arguments(value: Tensor) -> list[Tensor]:
    """The tensors that an expressible `value` is computed from."""
    first, *rest = value.owner.inputs
    if isinstance(value.owner.op, CheckAndRaise):
        rest = [_scalar_tensor(x) for x in rest]
    return [first, *rest]


def lift(
    writes: Sequence[tuple[Region, Tensor]], regions: Mapping[Tensor, Region], calls: Calls = ()
) -> tuple[Dataflow, list[Tensor]]:
    """Return the dataflow of the writes, and the variable to pass for each of its buffers.

    Lifting stops at the keys of `regions`, and at whatever is not `expressible`.
    """
    lifter = _Lifter(regions)
    places = [lifter.place(region) for region, _ in writes]
    children = cache(lambda x: arguments(x) if x not in regions and expressible(x, calls) else [])
    for value in postorder([value for _, value in writes], children):
        if children(value):
            lifter.lifted[value] = lifter.compute(value)
    lifted_writes = tuple(
        Write(place, lifter.get(value, region.shape), region.owner)
        for place, (region, value) in zip(places, writes, strict=True)
    )
    flow = Dataflow(
        tuple(lifter.buffers), tuple(lifter.builder.nodes), lifted_writes, tuple(lifter.required)
    )
    return flow, list(lifter.variables)


class _Lifter:
    def __init__(self, regions: Mapping[Tensor, Region]) -> None:
        self.regions = regions
        self.builder = Builder()
        self.buffers: list[Buffer] = []
        self.variables: dict[Tensor, int] = {}
        self.lifted: dict[Tensor, int] = {}
        self.required: list[Requirement] = []

    def place(self, region: Region) -> Place:
        variable = region.variable
        if variable not in self.variables:
            packed = region.offset is not None
            shape = region.packed_shape or (
                variable.get_value(borrow=True).shape if packed else region.shape
            )
            self.variables[variable] = len(self.buffers)
            self.buffers.append(Buffer(variable.dtype, shape, region.label))
        offset = (region.offset or 0) * np.dtype(variable.dtype).itemsize
        return Place(self.variables[variable], offset, variable.dtype, squeezed(region.shape))

    def get(self, value: Tensor, context: Shape = ()) -> int:
        """The node for `value`. An input's unknown lengths must be those of `context`."""
        if value in self.lifted:
            return self.lifted[value]
        region = self.regions.get(value)
        if region is None:
            if isinstance(value, Constant) and value.data.size == 1:
                return self.builder.constant(value.data, value.dtype)
            shape = tuple(context[i] if n is None else n for i, n in enumerate(value.type.shape))
            # Each such array gets loops of its own, as a parameter does.
            owner = NO_PARAMETER + len(self.lifted) if squeezed(shape) else None
            region = Region(value, shape, owner)
        self.lifted[value] = self.builder.read(self.place(region), region.owner)
        return self.lifted[value]

    def compute(self, value: Tensor) -> int:
        op, dtype, shape = value.owner.op, value.dtype, squeezed(value.type.shape)
        build = self.builder
        args = [self.get(x, value.type.shape) for x in arguments(value)]
        if isinstance(op, Elemwise):
            return build.cast(self._elementwise(op.scalar_op, args, dtype), dtype, shape)
        if isinstance(op, DimShuffle):
            return build.reshape(args[0], shape)
        if isinstance(op, CAReduce):
            return self._reduction(value, args[0])
        if isinstance(op, MakeVector):
            return build.reshape(build.stack(args, dtype), shape)
        if hasattr(op, "array_function"):
            shapes = tuple(x.type.shape for x in [*value.owner.inputs, value])
            return build.derive("call", args, dtype, shape, (op.array_function, shapes))
        if isinstance(op, Conversion):
            return build.derive(op.name, args, dtype, shape)
        if isinstance(op, NormOp):
            name = ("norm_root", "norm_unit")[value.index]
            return build.derive(name, args, dtype, shape, op.axes if shape else None)
        self.required += [Requirement(build.cast(x, "bool"), op.exc_type, op.msg) for x in args[1:]]
        return args[0]

    def _elementwise(self, op: ps.ScalarOp, args: list[int], dtype: str) -> int:
        """Spell out promotion, so that back ends need no rules of their own for it."""
        build, name = self.builder, _ELEMENTWISE[type(op)]
        if name == "cast":
            return args[-1]
        if name == "switch":
            choices = [build.cast(x, dtype) for x in args[1:]]
            return build.elementwise(name, dtype, build.cast(args[0], "bool"), *choices)
        common = dtype
        if name in COMPARISONS:
            common = np.result_type(*(build.nodes[x].dtype for x in args)).name
        args = [build.cast(x, common) for x in args]
        if name in ("add", "mul"):
            return reduce(lambda a, b: build.elementwise(name, dtype, a, b), args)
        if name == "pow":
            for exponent, cheaper in ((2, "sqr"), (0.5, "sqrt")):
                if dtype.startswith("float") and args[1] == build.constant(exponent, dtype):
                    return build.elementwise(cheaper, dtype, args[0])
        return build.elementwise(name, dtype, *args)

    def _reduction(self, value: Tensor, operand: int) -> int:
        op, build = value.owner.op, self.builder
        name = _reduction_name(value)
        assert name is not None
        full = value.owner.inputs[0].type.shape
        kept = tuple(1 if op.axis is None or i in op.axis else n for i, n in enumerate(full))
        wide = (op.acc_dtype if name == "sum" else None) or value.dtype
        result = build.reduce(name, build.cast(operand, wide), squeezed(kept))
        return build.reshape(build.cast(result, value.dtype), squeezed(value.type.shape))


def _reduction_name(value: Tensor) -> str | None:
    known = _REDUCTIONS | (_BOOLEAN_REDUCTIONS if value.dtype == "bool" else {})
    op = value.owner.op
    return known.get(type(op.scalar_op)) if (op.acc_dtype or value.dtype) in DTYPES else None


def _is_dense(value: Tensor) -> bool:
    return isinstance(value.type, DenseTensorType) and value.type.dtype in DTYPES


def _is_sized(value: Tensor) -> bool:
    return _is_dense(value) and None not in value.type.shape


def _scalar_tensor(condition: Tensor) -> Tensor | None:
    """The tensor behind a check's condition, which PyTensor holds as a bare scalar."""
    if condition.owner and isinstance(condition.owner.op, ScalarFromTensor):
        return condition.owner.inputs[0]
    return condition if _is_dense(condition) else None
