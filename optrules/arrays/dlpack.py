"""Reads the addresses and forms of many tensors in one native loop, by DLPack's C exchange API."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from optrules.cpu.native import compiled
from optrules.cpu.primitives import INT32, INT64, call, pointer, record, stack_words
from optrules.cpu.system import get_item

# `DLTensor`. Two pairs of its 32-bit fields are a word each here, with the rank first in its own.
_TENSOR = np.dtype([(x, "int64") for x in ("data", "device", "kind", "shape", "strides", "offset")])
_TENSOR_WORDS, _RANK = _TENSOR.itemsize // 8, 16
_MIXER = 0x5851F42D4C957F2D
_READER = 5  # Where `DLPackExchangeAPI` has `dltensor_from_py_object_no_sync`, in words.

_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# This kind of call keeps the GIL, and raises the exception that the reader sets.
_Loop = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.py_object, *[ctypes.c_int64] * 2)


def reader_for(kind: type) -> int:
    """The address of a class's function that describes an instance, or 0 if it has none."""
    if (capsule := getattr(kind, "__dlpack_c_exchange_api__", None)) is None:
        return 0
    table = _capsule_address(capsule, b"dlpack_exchange_api")
    is_known = ctypes.c_uint32.from_address(table).value == 1  # The major version.
    return ctypes.c_int64.from_address(table + 8 * _READER).value if is_known else 0


def addresses_and_forms(reader: int, tensors: list[object]) -> list[Sequence[int]]:
    """A form is a hash of the device, the dtype, the shape and the strides."""
    found = np.empty((2, len(tensors)), "int64")
    _loop()(reader, tensors, len(tensors), found.ctypes.data)
    return [row.data for row in found]  # These compare as lists do, but make no ints.


def _read_all(reader: int, tensors: int, count: int, results: int) -> int:
    room, found = stack_words(_TENSOR_WORDS), pointer(results, INT64)
    x = record(room, _TENSOR, 0)
    for i in range(count):
        if call(reader, get_item(tensors, i), room) & 0xFFFFFFFF:
            return 1
        form = x.device * _MIXER + x.kind
        for axis in range(pointer(room + _RANK, INT32)[0]):
            form = form * _MIXER + pointer(x.shape, INT64)[axis]
            form = form * _MIXER + pointer(x.strides, INT64)[axis]
        found[i], found[count + i] = x.data + x.offset, form
    return 0


@cache
def _loop() -> Callable[[int, object, int, int], int]:
    return _Loop(compiled(_read_all))
