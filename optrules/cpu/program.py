"""Lays a plan out as the tables that the driver runs."""

import ctypes
import math
import operator
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from optrules.cpu import driver, tables, threads
from optrules.cpu.blockwise import Coding
from optrules.cpu.host_arrays import NumPy
from optrules.cpu.kernels import compiled_kernel
from optrules.cpu.pool import compiled_helper_main
from optrules.cpu.tasks import Split, split, unsplit
from optrules.graph.checks import shape_message
from optrules.plan.dataflow import Buffer, Dataflow, Requirement
from optrules.plan.library import Library
from optrules.plan.loops import Layouts, axes
from optrules.plan.stages import ArrayCall, plan

# Two tasks each, so that small models never pay to wake a thread.
_ELEMENTS_PER_THREAD = 2**17
_BLOCK_SIZE = 2**15


class Program:
    """`run(address, arguments)` is the native step, which the entry modules call."""

    def __init__(
        self, flow: Dataflow, layouts: Layouts | None = None, library: Library | None = None
    ) -> None:
        self._layouts = layouts or {}
        make_calls = partial(_make_calls, library or NumPy(), self._layouts)
        self.buffers, self.written = flow.buffers, flow.written
        lengths = [length for buffer in flow.buffers for length in buffer.shape]
        self.run = driver.compiled_run()
        self._tables: list[np.ndarray] = []
        self._free = self._end = self._room_words = 0
        self._complaint = partial(_complain, flow.buffers, flow.requirements)

        planned = plan(flow)
        stages: list[list[Split]] = []
        self._calls: list[Callable[..., None] | None] = []
        for loops, calls in zip(planned.stages, planned.calls, strict=True):
            splits = [split(loop, planned.workspace) for loop in loops]
            stages.append([tasks for tasks, _ in splits])
            self._calls.append(partial(make_calls, calls) if calls else None)
            if gathers := [unsplit(loop) for _, loops in splits for loop in loops]:
                stages.append(gathers)
                self._calls.append(None)
        self.scratch_size = planned.workspace.scratch_size
        self._reduces = any(_is_reduction(x) for splits in stages for x in splits)
        initial, rows = planned.workspace.initial, list(map(self._stage, stages, self._calls))
        self.address = self._record(
            tables.PROGRAM,
            stages=self._table(rows, tables.STAGE),
            stage_count=len(stages),
            lengths=self._table(lengths),
            length_count=len(lengths),
            buffer_count=len(flow.buffers),
            flags=self._table([(f.buffer, f.offset, 0) for f in planned.flags], tables.OPERAND),
            flag_count=len(planned.flags),
            initial=self._table(initial, "uint8"),
            initial_size=len(initial),
            scratch_size=self.scratch_size,
            room_words=self._room_words,
            pool=threads.pool.ctypes.data,
            helper_main=compiled_helper_main() if any(n > 1 for _, _, n, _ in rows) else 0,
            complain=id(self._complaint),
        )

    def _stage(self, splits: list[Split], calls: Callable[..., None] | None) -> tuple[int, ...]:
        tasks = []
        for each in splits:
            loop = self._loop(each)
            tasks += [(loop, start, stop, part) for part, (start, stop) in enumerate(each.ranges)]
        if self._reduces and splits and not _is_reduction(splits[-1]):
            tasks.reverse()  # What a pass of reductions read last is still in the cache.
        elements = sum(math.prod(each.loop.shape) for each in splits)
        most_threads = min(len(tasks), threads.MOST_THREADS, elements // _ELEMENTS_PER_THREAD)
        return self._table(tasks, tables.TASK), len(tasks), most_threads, id(calls) if calls else 0

    def _loop(self, tasks: Split) -> int:
        loop = tasks.loop
        lengths, strides = zip(*axes(loop, self._layouts, range(len(loop.shape))), strict=True)
        sizes = [np.dtype(place.dtype).itemsize for place in loop.operands]
        operands = [
            (place.buffer, place.offset, part_stride)
            for place, part_stride in zip(loop.operands, tasks.part_strides, strict=True)
        ]
        seeds = [(*place[:2], 0) for each in loop.encoded for place in each[1:]]
        coding = Coding(tuple(loop.coded), loop.decoded, tuple(x.operand for x in loop.encoded))
        moving = tuple(map(operator.floordiv, strides[0], sizes))
        self._room_words = max(self._room_words, tables.HEAD + len(operands) + coding.words)
        for row in strides:  # A kernel finds its own place in the blocks, from their start.
            for j in coding.operands:
                row[j] = 0
        return self._record(
            tables.LOOP,
            kernel=compiled_kernel(loop.kernel, moving, coding),
            operands=self._table(operands + seeds, tables.OPERAND),
            operand_count=len(operands + seeds),
            lengths=self._table(lengths),
            strides=self._table([row + [0] * len(seeds) for row in strides]),
            gate=self._table([(*loop.gate[:2], 0)], tables.OPERAND) if loop.gate else 0,
            size=math.prod(loop.shape),
        )

    def _table(self, rows: Sequence[object], dtype: DTypeLike = "int64") -> int:
        """Tables lie end to end, so that the processor has fetched a loop's before it is due."""
        data = np.array(rows, dtype).tobytes()
        if len(data) >= self._end - self._free:
            self._tables.append(block := np.empty(max(len(data), _BLOCK_SIZE) // 8 + 1, "int64"))
            self._free, self._end = block.ctypes.data, block.ctypes.data + block.nbytes
        address, self._free = self._free, self._free + len(data) + -len(data) % 8
        return ctypes.memmove(address, data, len(data))

    def _record(self, dtype: np.dtype, **fields: int) -> int:
        return self._table([tuple(fields[name] for name in dtype.names or ())], dtype)


def _is_reduction(tasks: Split) -> bool:
    return any(x.reduction for x in tasks.loop.kernel.outputs)


def _complain(
    buffers: Sequence[Buffer], requirements: Sequence[Requirement], problem: int, arguments: int
) -> None:
    if problem == driver.NO_MEMORY:
        raise MemoryError("There is no memory left for the optimizer step's workspace.")
    if problem == driver.WRONG_SHAPE:
        words = ctypes.c_int64 * sum(1 + len(buffer.shape) for buffer in buffers)
        lengths = iter(words.from_address(arguments)[len(buffers) :])
        for _, shape, label in buffers:
            if (found := tuple(islice(lengths, len(shape)))) != shape:
                raise ValueError(shape_message(label, shape, found))
    _, error, message = requirements[problem]
    raise error(message)


def _make_calls(
    library: Library, layouts: Layouts, calls: Sequence[ArrayCall], table: int, _: int
) -> None:
    library.call(calls, lambda i: ctypes.c_int64.from_address(table + 8 * i).value, layouts)


_programs: WeakValueDictionary[str, Program] = WeakValueDictionary()
_building = threading.Lock()


def program_for(flow: Dataflow) -> Program:
    """Equal dataflows share one, which is freed with the last reference to it."""
    with _building:
        program = _programs.get(flow.digest)
        if program is None:
            program = _programs[flow.digest] = Program(flow)
        return program
