"""Reads the addresses and forms of many NumPy arrays in one native loop, by NumPy's C interface."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from optrules.cpu.cells import DATA, DESCRIPTOR, FLAGS, LENGTHS, RANK, STRIDES, WRITEABLE
from optrules.cpu.native import compiled
from optrules.cpu.primitives import INT32, INT64, mixed, pointer, word
from optrules.cpu.system import TYPE, items_of

_NDARRAY = id(np.ndarray)
_KIND = TYPE + 2  # The word at which a dtype has its letters, its byte order and its number.


def addresses_and_forms(arrays: list[object]) -> list[Sequence[int]] | None:
    """A form is a hash of all but the address. It is None unless all are plain NumPy arrays."""
    addresses, forms = array("q", [0]) * len(arrays), array("q", [0]) * len(arrays)
    results = addresses.buffer_info()[0], forms.buffer_info()[0]
    return None if _loop()(items_of(arrays), len(arrays), *results) else [addresses, forms]


def _read_all(items: int, count: int, addresses: int, forms: int) -> int:
    for i in range(count):
        x = word(items, i)
        if word(x, TYPE) != _NDARRAY:
            return 1
        lengths, strides = word(x + LENGTHS, 0), word(x + STRIDES, 0)
        is_writeable = pointer(x + FLAGS, INT32)[0] & WRITEABLE
        form = mixed(word(word(x + DESCRIPTOR, 0), _KIND), is_writeable)
        for axis in range(pointer(x + RANK, INT32)[0]):
            form = mixed(mixed(form, word(lengths, axis)), word(strides, axis))
        pointer(addresses, INT64)[i], pointer(forms, INT64)[i] = word(x + DATA, 0), form
    return 0


@cache
def _loop() -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 5)(compiled(_read_all))
