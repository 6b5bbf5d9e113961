"""What every back end needs to walk a loop: its axes, and partial results for its reductions."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from optrules.graph import Shape
from optrules.plan.dataflow import Place
from optrules.plan.stages import Loop, Workspace, copy_loop

# For the places that are not C-ordered, by buffer and offset: the strides in bytes of the axes
# longer than 1.
Layouts = Mapping[tuple[int, int], tuple[int, ...]]


class LoopAxis(NamedTuple):
    """`strides` has each operand's stride in bytes."""

    length: int
    strides: list[int]


def axes(loop: Loop, layouts: Layouts, among: Iterable[int]) -> list[LoopAxis]:
    """Some of the loop's axes, innermost first, merged where all operands allow it."""
    if loop.strides:
        return [LoopAxis(loop.shape[0], list(loop.strides))]
    columns = [strides_of(place, loop.shape, layouts) for place in loop.operands]
    among, merged = sorted(among, reverse=True), list[LoopAxis]()
    if layouts and not loop.coded:  # Follow memory in the order that most whole tensors have.
        whole = [x for x, p in zip(columns, loop.operands, strict=True) if p.shape == loop.shape]
        orders = Counter(tuple(sorted(among, key=lambda axis: abs(x[axis]))) for x in whole)
        among = list(max(orders, key=orders.__getitem__, default=among))
    for axis in among:
        length, strides = loop.shape[axis], [column[axis] for column in columns]
        if merged and strides == [stride * merged[-1].length for stride in merged[-1].strides]:
            merged[-1] = LoopAxis(merged[-1].length * length, merged[-1].strides)
        elif length > 1:
            merged.append(LoopAxis(length, strides))
    return merged or [LoopAxis(1, [0] * len(columns))]


def in_parts(loop: Loop, parts: int, workspace: Workspace) -> tuple[Loop, list[int], list[Loop]]:
    """Give each of `parts` workers its own place for each of the loop's reductions.

    Returns the loop, each operand's stride from one part to the next, and the loops that must then
    combine the parts.
    """
    operands, part_strides, gathers = list(loop.operands), [0] * len(loop.operands), []
    for j, _, reduction in loop.kernel.outputs:
        if reduction and parts > 1:
            total = operands[j]
            partials = workspace.accumulator(reduction, total.dtype, (parts, *total.shape))
            operands[j] = partials._replace(shape=total.shape)
            part_strides[j] = math.prod(total.shape) * np.dtype(total.dtype).itemsize
            gathers.append(copy_loop(partials, total, reduction))
    return loop._replace(operands=tuple(operands)), part_strides, gathers


def strides_of(place: Place, shape: Shape, layouts: Layouts) -> list[int]:
    """The place's strides in bytes, when it is broadcast to `shape`."""
    own = (1,) * (len(shape) - len(place.shape)) + place.shape
    if place[:2] in layouts:
        given = iter(layouts[place[:2]])
        return [0 if n == 1 else next(given) for n in own]
    size = np.dtype(place.dtype).itemsize
    return [0 if n == 1 else size * math.prod(own[axis + 1 :]) for axis, n in enumerate(own)]
