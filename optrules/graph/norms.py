"""L2 norms that neither overflow nor underflow, and scaling by them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.type import TensorType

from optrules.graph import Scalar, Tensor
from optrules.graph.checks import is_finite
from optrules.graph.precision import operands, scalar_behind, settle, wide_literals
from optrules.pickling import Stored

Axes = tuple[int, ...] | None

# Entries beyond the first number, or its inverse, are rescaled by the second before squaring.
# float32 has its own pair because JAX mode has no float64 when floatX is float32.
SAFE_RANGE = {"float32": (2.0**40, 2.0**80), "float64": (2.0**400, 2.0**600)}


class Norm(NamedTuple):
    """A norm as `root * unit`, since the norm of finite numbers can exceed float64."""

    root: Tensor
    unit: Tensor

    @property
    def value(self) -> Tensor:
        return self.root * self.unit

    def exceeds(self, limit: Scalar) -> Tensor:
        return self.root > limit / self.unit


class NormOp(Stored, OpFromGraph):
    """Marks a norm, so that the plan can take it in one pass. Plain graphs inline it."""

    axes: Axes


def norm(*tensors: Tensor, axes: Axes = None) -> Norm:
    """The joint norm of the tensors' finite entries, or one tensor's norms over `axes`."""
    settled = [settle(x) for x in tensors]
    if 0 in settled[0].type.shape:
        axes = None
    return Norm(*norm_op(tuple(x.type for x in settled), axes)(*settled))


def slice_axes(p: Tensor, axis: int | tuple[int, ...] | None, as_torch: bool | None = None) -> Axes:
    """Check `axis` against a parameter. None gives the axes that hold one unit's weights.

    In a matrix those are a column's, as in `x @ w`, or with `as_torch` a row's.
    """
    if axis is None and p.ndim == 2 and not as_torch:
        return (0,)
    if axis is None:
        return tuple(range(1, p.ndim)) or None
    axes = (axis,) if isinstance(axis, int) else axis
    distinct = {each % p.ndim for each in axes if -p.ndim <= each < p.ndim}
    if len(distinct) != len(axes):
        raise ValueError(
            f"axis={axis} does not fit parameter {p.name}, which has shape {p.type.shape}. "
            "Name each axis once, or choose parameters with only= or exclude=."
        )
    return tuple(sorted(distinct))


def shrink_to(tensors: Sequence[Tensor], size: Norm, limit: Scalar) -> list[Tensor]:
    """Scale the tensors by `min(1, limit / size)`."""
    return scale_to(tensors, size, limit, size.exceeds(limit))


def scale_to(tensors: Sequence[Tensor], size: Norm, target: Scalar, where: Tensor) -> list[Tensor]:
    """Scale the tensors by `target / size` where the condition holds."""
    root = pt.switch(where, size.root, 1)
    # A ratio past the range of the tensor's dtype is applied as its square root, twice.
    half = pt.sqrt(target / root) / pt.sqrt(size.unit)
    extreme = where & ((half < 2.0**-32) | (half > 2.0**32))
    first = pt.switch(extreme, half, pt.switch(where, target / root / size.unit, 1))
    second = pt.switch(extreme, half, 1)
    return [x * first.astype(x.dtype) * second.astype(x.dtype) for x in tensors]


def normalized(x: Tensor, epsilon: Scalar, axes: Axes = None) -> Tensor:
    """`x / (norm + epsilon)`, with the norm of all of `x`, or over `axes`."""
    size = norm(x, axes=axes)
    return x * (1 / size.unit / (size.root + epsilon / size.unit)).astype(x.dtype)


def peak(x: Tensor) -> Tensor:
    """The largest magnitude in `x`. It is not finite if an entry is not."""
    x = settle(x)
    if 0 in x.type.shape:
        return pt.constant(0, dtype=x.dtype)
    if x.ndim and len(factors := operands(x, ps.Mul)) == 2:
        # Rounding keeps order, so a guard can share the pass over the unscaled gradient.
        tensor, scale = sorted(factors, key=lambda factor: scalar_behind(factor) is not None)
        if (scalar := scalar_behind(scale)) is not None:
            return peak(tensor) * abs(scalar)
    if x.ndim and (choice := operands(x, ps.Switch)) and operands(choice[2], ps.Second):
        # Likewise where a scalar says that the gradient is absent, and so is filled with zeros.
        present, fill = scalar_behind(choice[0]), scalar_behind(choice[2].owner.inputs[1])
        if present is not None and fill is not None:
            return pt.switch(present, peak(choice[1]), abs(fill))
    # NaN becomes infinity, because some back ends' `max` drops it.
    infinity = np.array(np.inf, x.dtype)
    return _never_empty(pt.switch(abs(x) < infinity, abs(x), infinity)).max()


@lru_cache(maxsize=256)
def norm_op(types: tuple[TensorType, ...], axes: Axes) -> NormOp:
    """The Op for inputs of these types: find the peak, then sum squares relative to it."""
    inputs = [each() for each in types]
    bound, rescale = SAFE_RANGE[np.result_type("float32", *(x.dtype for x in inputs)).name]
    with wide_literals():
        sizes = [
            pt.switch(is_finite(x), abs(x).astype("float64"), 0.0)
            for x in inputs
            if 0 not in x.type.shape
        ]
        top = _reduce(pt.max, sizes if axes else list(map(_never_empty, sizes)), axes)
        unit = pt.switch(top > bound, rescale, pt.switch(top < 1 / bound, 1 / rescale, 1.0))
        # `minimum` keeps fast-math from squaring the unit separately, which would overflow.
        scaled = [pt.minimum(size / unit, np.inf) for size in sizes]
        root = pt.sqrt(_reduce(pt.sum, [pt.sqr(x) for x in scaled], axes))
    op = NormOp(inputs, [root, unit], inline=True, on_unused_input="ignore")
    op.axes = axes
    return op


def _never_empty(sizes: Tensor) -> Tensor:
    """With a 0 added if the length is unknown, since nothing has no maximum."""
    if None not in sizes.type.shape:
        return sizes
    return pt.concatenate([sizes.ravel(), np.zeros(1, sizes.dtype)])


def _reduce(reduction: Callable[..., Tensor], tensors: list[Tensor], axes: Axes) -> Tensor:
    if not tensors:
        return pt.zeros((), "float64")
    if axes is not None:
        return reduction(tensors[0], axis=axes, keepdims=True)
    return reduction(pt.stack([reduction(x) for x in tensors]))
