"""Splits loops into tasks. The split depends on shapes alone, and so do the results."""

import math
from typing import NamedTuple

import numpy as np

from optrules.graph import Shape
from optrules.plan.dataflow import Place
from optrules.plan.stages import Loop, Workspace, copy_loop

TASK_SIZE = 2**16
# A task reduces at least this many elements into each of its own partial results.
_ELEMENTS_PER_PARTIAL = 256


class Split(NamedTuple):
    """A loop's tasks. Task `i` finds operand `j` moved by `i * part_strides[j]` bytes."""

    loop: Loop
    ranges: list[tuple[int, int]]
    part_strides: list[int]


def task_ranges(size: int, task_size: int = TASK_SIZE) -> list[tuple[int, int]]:
    return [(start, min(start + task_size, size)) for start in range(0, size, task_size)]


def split(loop: Loop, workspace: Workspace) -> tuple[Split, list[Loop]]:
    """Return the loop's tasks, and the loops that must then add up their partial reductions."""
    reductions = [(j, reduction) for j, _, reduction in loop.kernel.outputs if reduction]
    widest = max((math.prod(loop.operands[j].shape) for j, _ in reductions), default=0)
    ranges = task_ranges(math.prod(loop.shape), max(TASK_SIZE, _ELEMENTS_PER_PARTIAL * widest))
    operands, part_strides, gathers = list(loop.operands), [0] * len(loop.operands), []
    for j, reduction in reductions if len(ranges) > 1 else ():
        total = operands[j]
        partials = workspace.accumulator(reduction, total.dtype, (len(ranges), *total.shape))
        operands[j] = partials._replace(shape=total.shape)
        part_strides[j] = math.prod(total.shape) * np.dtype(total.dtype).itemsize
        gathers.append(copy_loop(partials, total, reduction))
    return Split(loop._replace(operands=tuple(operands)), ranges, part_strides), gathers


def unsplit(loop: Loop) -> Split:
    return Split(loop, [(0, math.prod(loop.shape))], [0] * len(loop.operands))


def axes(loop: Loop) -> tuple[list[int], list[list[int]]]:
    """The lengths and operand strides of the loop's axes, innermost first, merged if possible."""
    columns = [_strides(place, loop.shape) for place in loop.operands]
    lengths: list[int] = []
    rows: list[list[int]] = []
    for axis, length in reversed(list(enumerate(loop.shape))):
        row = [column[axis] for column in columns]
        if rows and row == [stride * lengths[-1] for stride in rows[-1]]:
            lengths[-1] *= length
        elif length > 1:
            lengths.append(length)
            rows.append(row)
    return lengths or [1], rows or [[0] * len(columns)]


def _strides(place: Place, shape: Shape) -> list[int]:
    own = (1,) * (len(shape) - len(place.shape)) + place.shape
    size = np.dtype(place.dtype).itemsize
    return [0 if n == 1 else size * math.prod(own[axis + 1 :]) for axis, n in enumerate(own)]
