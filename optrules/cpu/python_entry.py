"""Runs a step on NumPy arrays that Python holds: in C mode, FAST_COMPILE mode and callbacks."""

import ctypes
from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np
from pytensor.graph.op import StorageCellType

from optrules.cpu import cells, driver
from optrules.cpu.program import Program
from optrules.graph.checks import shape_message

# This kind of call keeps the GIL, and raises the exception that the driver sets.
_Run = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def run_step(
    program: Program, in_place: Collection[int], inputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    arrays = [
        np.require(x, b.dtype, ["C", "A", "E"])
        for x, b in zip(inputs, program.buffers, strict=True)
    ]
    for index in program.written:
        if index not in in_place or not arrays[index].flags.writeable:
            arrays[index] = arrays[index].copy()
    for array, buffer in zip(arrays, program.buffers, strict=True):
        if array.ndim != len(buffer.shape):
            raise ValueError(shape_message(buffer.label, buffer.shape, array.shape))
    run_at(program, [x.ctypes.data for x in arrays] + [n for x in arrays for n in x.shape])
    return [arrays[index] for index in program.written]


def run_at(program: Program, words: Sequence[int]) -> None:
    """`words` are the buffers' addresses, followed by the lengths of all their axes."""
    table = np.array(words, "int64")
    native_step()(program.address, table.ctypes.data)


@cache
def native_step() -> Callable[[int, int], int]:
    """It takes the addresses of a program and of its words."""
    return _Run(driver.compiled_run())


def thunk(
    program: Program,
    in_place: Collection[int],
    inputs: list[StorageCellType],
    outputs: list[StorageCellType],
    computed: list[StorageCellType],
) -> Callable[[], None]:
    """A function that runs the step on PyTensor's storage cells."""
    table = cells.table(program, in_place, inputs, outputs, computed)
    run_cells, address = _run_cells(), table.ctypes.data

    def step(_table: np.ndarray = table) -> None:
        if run_cells(address, None) == cells.UNFIT:
            results = run_step(program, in_place, [cell[0] for cell in inputs])
            for cell, result in zip(outputs, results, strict=True):
                cell[0] = result
            for cell in computed:
                cell[0] = True

    return step


def function(program: Program, in_place: Collection[int]) -> Callable[..., list[np.ndarray]]:
    """As `run_step`, with the speed of a thunk."""
    inputs: list[StorageCellType] = [[None] for _ in program.buffers]
    outputs: list[StorageCellType] = [[None] for _ in program.written]
    step = thunk(program, in_place, inputs, outputs, [])

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        for cell, array in zip(inputs, arrays, strict=True):
            cell[0] = array
        try:
            step()
            return [cell[0] for cell in outputs]
        finally:
            for cell in inputs + outputs:
                cell[0] = None

    return call


@cache
def _run_cells() -> Callable[[int, None], int]:
    return _Run(cells.compiled_run())
