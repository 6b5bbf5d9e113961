"""Native code that runs a step straight from PyTensor's storage cells, with no Python for each."""

from collections.abc import Collection
from functools import cache

import numpy as np
from pytensor.graph.op import StorageCellType

from optrules.cpu.native import compiled
from optrules.cpu.primitives import (
    INT32,
    INT64,
    call,
    pointer,
    record,
    stack_words,
    word,
)
from optrules.cpu.program import Program
from optrules.cpu.system import TYPE, get_item, keep, set_item
from optrules.cpu.tables import CELL, CELLS

UNFIT = 2  # Some array must be copied or converted first, and nothing was done.

# Where the fields of PyArrayObject are, in NumPy's C interface.
_HEAD = object.__basicsize__
DATA, RANK, LENGTHS, STRIDES, DESCRIPTOR, FLAGS = (_HEAD + 8 * i for i in (0, 1, 2, 3, 5, 6))
_C_ORDERED_AND_ALIGNED, WRITEABLE = 0x101, 0x400


def table(
    program: Program,
    in_place: Collection[int],
    inputs: list[StorageCellType],
    outputs: list[StorageCellType],
    computed: list[StorageCellType],
) -> np.ndarray:
    """A `CELLS` record and then a `CELL` for each input. The caller keeps the cells alive."""
    results = dict(zip(program.written, map(id, outputs), strict=True))
    flags = dict(zip(program.written, map(id, computed), strict=False))
    count = len(inputs) if len(in_place) == len(results) else -1
    words = [program.run, program.address, count, id(np.ndarray), id(True)]
    words.append(sum(1 + len(buffer.shape) for buffer in program.buffers))
    for i, (cell, buffer) in enumerate(zip(inputs, program.buffers, strict=True)):
        needed = _C_ORDERED_AND_ALIGNED | (WRITEABLE if i in results else 0)
        words += [id(cell), id(np.dtype(buffer.dtype)), len(buffer.shape), needed]
        words += [results.get(i, 0), flags.get(i, 0)]
    return np.array(words, "int64")


_FIRST_CELL = CELLS.itemsize


def _run(address: int, unused: int) -> int:
    head = record(address, CELLS, 0)
    if head.count < 0:
        return UNFIT
    table = stack_words(head.word_count)
    words, used = pointer(table, INT64), head.count
    for i in range(head.count):
        cell = record(address + _FIRST_CELL, CELL, i)
        array = get_item(cell.source, 0)
        if (
            word(array, TYPE) != head.array_type
            or pointer(array + DESCRIPTOR, INT64)[0] != cell.descriptor
            or pointer(array + RANK, INT32)[0] != cell.rank
            or pointer(array + FLAGS, INT32)[0] & cell.needed != cell.needed
        ):
            return UNFIT
        words[i] = pointer(array + DATA, INT64)[0]
        for axis in range(cell.rank):
            words[used] = pointer(pointer(array + LENGTHS, INT64)[0], INT64)[axis]
            used += 1
    if call(head.run, head.program, table):
        return 1
    for i in range(head.count):
        cell = record(address + _FIRST_CELL, CELL, i)
        if cell.result:
            keep(get_item(cell.source, 0))
            set_item(cell.result, 0, get_item(cell.source, 0))
        if cell.computed:
            keep(head.true)
            set_item(cell.computed, 0, head.true)
    return 0


@cache
def compiled_run() -> int:
    return compiled(_run)
