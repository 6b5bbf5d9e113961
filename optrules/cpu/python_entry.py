"""Runs a step from Python: FAST_COMPILE mode, and machines with no C compiler."""

import ctypes
from collections.abc import Collection, Sequence

import numpy as np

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
    words = [x.ctypes.data for x in arrays] + [length for x in arrays for length in x.shape]
    _Run(program.run)(program.address, (ctypes.c_int64 * len(words))(*words))
    return [arrays[index] for index in program.written]
