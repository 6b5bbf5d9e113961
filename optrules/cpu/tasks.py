"""Splits loops into tasks. The split depends on shapes alone, and so do the results."""

import math
from typing import NamedTuple

from optrules.plan.loops import in_parts
from optrules.plan.stages import Loop, Workspace

# Both are multiples of `BLOCK`, so that no two tasks share an 8-bit block.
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
    totals = [loop.operands[j] for j, _, reduction in loop.kernel.outputs if reduction]
    widest = max((math.prod(total.shape) for total in totals), default=0)
    ranges = task_ranges(math.prod(loop.shape), max(TASK_SIZE, _ELEMENTS_PER_PARTIAL * widest))
    loop, part_strides, gathers = in_parts(loop, len(ranges), workspace)
    return Split(loop, ranges, part_strides), gathers


def unsplit(loop: Loop) -> Split:
    return Split(loop, [(0, math.prod(loop.shape))], [0] * len(loop.operands))
