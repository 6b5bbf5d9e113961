"""Lays a plan out as launches: blocks, and the tables that `prelude.cuh` reads.

The layout depends on shapes alone, so the order of every sum does too.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from optrules.cuda.kernels import DeviceFunction, module_source
from optrules.graph import Shape
from optrules.plan.dataflow import Dataflow
from optrules.plan.loops import Layouts, axes, in_parts
from optrules.plan.stages import ArrayCall, Kernel, Loop, Output, Workspace, plan

THREADS = 256  # As in prelude.cuh.
_ELEMENTS_PER_THREAD = 32
_WARP = 32


class Tiling(NamedTuple):
    """How blocks share a loop. `Loop` in prelude.cuh has the same fields."""

    rows: int
    columns: int
    chunk: int
    parts: int
    lanes: int
    lane_step: int

    @property
    def blocks(self) -> int:
        return self.parts * math.ceil(self.rows / (THREADS // self.lanes))


class Launch(NamedTuple):
    """A stage's blocks each have a word in the tables, from `first_word`, that finds their loop.

    The `calls` come before it.
    """

    first_word: int
    blocks: int
    calls: list[ArrayCall]


@dataclass
class Grid:
    source: str
    tables: np.ndarray
    launches: list[Launch]
    workspace: Workspace


class _Work(NamedTuple):
    loop: Loop
    kept: list[int]
    tiling: Tiling
    part_strides: list[int]


def lay_out(flow: Dataflow, layouts: Layouts) -> Grid:
    planned = plan(flow)
    stages: list[list[_Work]] = []
    calls: dict[int, list[ArrayCall]] = defaultdict(list)
    for loops, following in zip(planned.stages, planned.calls, strict=True):
        stage, gathers = [], []
        for piece in map(_with_codes, chain.from_iterable(map(_by_reduced_axes, loops))):
            work = _work(piece, _ELEMENTS_PER_THREAD)
            loop, part_strides, more = in_parts(piece, work.tiling.parts, planned.workspace)
            stage.append(work._replace(loop=loop, part_strides=part_strides))
            gathers += [_work(gather, None) for gather in more]
        stages += filter(None, [stage, gathers])
        calls[len(stages)] += following

    words: list[int] = []
    functions, launches = [], list[Launch]()
    for stage in stages:
        numbers: dict[DeviceFunction, int] = {}
        loop_of_block: list[int] = []
        for work in stage:
            number = numbers.setdefault(_function(work.loop), len(numbers))
            gate = work.loop.gate[:2] if work.loop.gate else (0, -1)
            record = [number, len(loop_of_block), *gate, *_record(work, layouts)]
            loop_of_block += [len(words)] * work.tiling.blocks
            words += record
        functions.append(list(numbers))
        launches.append(Launch(len(words), len(loop_of_block), calls[len(launches)]))
        words += loop_of_block
    return Grid(module_source(functions), np.array(words, "int64"), launches, planned.workspace)


def _by_reduced_axes(loop: Loop) -> list[Loop]:
    """A block can reduce one way only, so a loop that has several is run once for each."""
    groups: dict[Shape, list[Output]] = defaultdict(list)
    for output in loop.kernel.outputs:
        groups[loop.operands[output.operand].shape if output.reduction else ()].append(output)
    return [
        loop._replace(kernel=Kernel(loop.kernel.instructions, tuple(outputs)))
        for outputs in groups.values()
    ]


def _with_codes(loop: Loop) -> Loop:
    """A coded operand is walked as its bytes. Each encoded one's seeds follow the operands."""
    places = [
        x._replace(dtype="int8") if j in loop.coded else x for j, x in enumerate(loop.operands)
    ]
    return loop._replace(operands=(*places, *(x for each in loop.encoded for x in each[1:])))


def _work(loop: Loop, per_thread: int | None) -> _Work:
    """With no limit `per_thread`, a row is not cut into parts."""
    operand, _, reduction = loop.kernel.outputs[0]
    total = loop.operands[operand].shape if reduction else ()
    kept = [axis for axis, n in enumerate(total, len(loop.shape) - len(total)) if n > 1]
    rows = math.prod(total)
    columns = math.prod(loop.shape) // rows
    # Neighbouring threads should touch neighbouring elements, be that along a row or across rows.
    across = bool(kept) and math.prod(loop.shape[kept[-1] + 1 :]) == 1
    rows_per_block = min(_power_of_two(rows), _WARP if across else THREADS // _WARP)
    lanes = min(THREADS // rows_per_block, _power_of_two(columns))
    chunk = columns if per_thread is None else lanes * per_thread
    lane_step = THREADS // lanes if across else 1
    tiling = Tiling(rows, columns, chunk, -(-columns // chunk), lanes, lane_step)
    return _Work(loop, kept, tiling, [0] * len(loop.operands))


def _function(loop: Loop) -> DeviceFunction:
    moving = tuple(bool(place.shape) for place in loop.operands)
    return DeviceFunction(loop.kernel, moving, loop.decoded, tuple(x.operand for x in loop.encoded))


def _record(work: _Work, layouts: Layouts) -> list[int]:
    loop = work.loop
    walked = axes(loop, layouts, set(range(len(loop.shape))) - set(work.kept))
    if work.kept:
        walked += axes(loop, layouts, work.kept)
    sizes = [np.dtype(place.dtype).itemsize if place.shape else 0 for place in loop.operands]
    record = [*work.tiling, len(walked) == 1 and walked[0].strides == sizes]
    record += [len(loop.operands), len(walked)]
    for place, part_stride in zip(loop.operands, work.part_strides, strict=True):
        record += [place.buffer, place.offset, part_stride]
    for length, strides in walked:
        record += [length, *strides]
    return record


def _power_of_two(n: int) -> int:
    """The smallest that is at least `n`."""
    return 1 << (n - 1).bit_length()
