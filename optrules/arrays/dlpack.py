"""Reads the addresses and forms of many tensors in one native loop, by DLPack's C exchange API."""

import ctypes
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from optrules.cpu.native import compiled
from optrules.cpu.primitives import (
    INT32,
    INT64,
    call,
    mixed,
    pointer,
    prefetch,
    record,
    stack_words,
    word,
)
from optrules.cpu.system import TYPE, is_subtype

# `DLTensor`. Two pairs of its 32-bit fields are a word each here, with the rank first in its own.
_TENSOR = np.dtype([(x, "int64") for x in ("data", "device", "kind", "shape", "strides", "offset")])
_TENSOR_WORDS, _RANK = _TENSOR.itemsize // 8, 16
_READER = 5  # Where `DLPackExchangeAPI` has `dltensor_from_py_object_no_sync`, in words.
_INNER = 2  # The word at which a tensor has its C++ object, and that its storage.
_INNER_WORDS = 23  # That object's dispatch keys are among so many first words.
_AHEAD = 4  # A storage is prefetched so many tensors early, and its C++ tensor twice as early.

_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# This kind of call keeps the GIL, and raises the exception that the reader sets.
_Loop = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 8)


@cache
def reader_for(kind: type) -> int:
    """The address of a class's function that describes an instance, or 0 if it has none."""
    if (capsule := getattr(kind, "__dlpack_c_exchange_api__", None)) is None:
        return 0
    table = _capsule_address(capsule, b"dlpack_exchange_api")
    is_known = ctypes.c_uint32.from_address(table).value == 1  # The major version.
    return ctypes.c_int64.from_address(table + 8 * _READER).value if is_known else 0


@cache
def _place_of_keys() -> int:
    """The word at which a C++ tensor has its dispatch keys, or 0 if it is not laid out as known.

    One key marks a view whose memory holds the opposite sign, which DLPack cannot describe.
    """
    torch = sys.modules["torch"]
    number = torch.zeros(1, dtype=torch.complex64, device="cpu")
    view = number.imag
    inner = ctypes.c_int64.from_address(id(view) + 8 * _INNER).value
    if inner != getattr(view, "_cdata", None):
        return 0
    words = (ctypes.c_int64 * _INNER_WORDS).from_address(inner)
    before = words[:]
    view.data = number.conj().imag
    changed = [i for i in range(_INNER_WORDS) if words[i] != before[i]]
    return changed[0] if len(changed) == 1 else 0


def addresses_and_forms(kind: type, items: int, count: int) -> list[Sequence[int]] | None:
    """`items` is a table of objects. A form is a hash of all but the address.

    It is None unless the class has a reader, and all are tensors of that class that it can read.
    """
    if not (reader := reader_for(kind)) or not (keys := _place_of_keys()):
        return None
    addresses, forms = array("q", [0]) * count, array("q", [0]) * count
    results = addresses.buffer_info()[0], forms.buffer_info()[0]
    try:
        failed = _loop()(reader, id(kind), keys, items, count, *results)
    except RuntimeError:
        return None
    return None if failed else [addresses, forms]


def _read_all(
    reader: int, kind: int, keys: int, items: int, count: int, addresses: int, forms: int
) -> int:
    room, known = stack_words(_TENSOR_WORDS), kind
    x = record(room, _TENSOR, 0)
    for i in range(count):
        its_kind = word(word(items, i), TYPE)
        if its_kind != known and not is_subtype(its_kind, kind):
            return 1
        known = its_kind
    for i in range(count):
        # After a backward pass nothing is cached, and waiting for each pointer triples the time.
        if i + 2 * _AHEAD < count:
            prefetch(word(word(items, i + 2 * _AHEAD), _INNER), 256)
            prefetch(word(word(word(items, i + _AHEAD), _INNER), _INNER), 128)
        if call(reader, word(items, i), room) & 0xFFFFFFFF:
            return 1
        inner = word(word(items, i), _INNER)
        form = mixed(mixed(word(inner, keys), x.device), x.kind)
        for axis in range(pointer(room + _RANK, INT32)[0]):
            form = mixed(mixed(form, word(x.shape, axis)), word(x.strides, axis))
        pointer(addresses, INT64)[i], pointer(forms, INT64)[i] = x.data + x.offset, form
    return 0


@cache
def _loop() -> Callable[..., int]:
    return _Loop(compiled(_read_all))
