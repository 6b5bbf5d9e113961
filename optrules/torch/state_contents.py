"""Tells whether `optimizer.state` has changed, and keeps none of its tensors alive to do so."""

import ctypes
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import torch

from optrules.arrays.dlpack import addresses_and_forms
from optrules.arrays.views import fingerprints
from optrules.cpu.native import compiled
from optrules.cpu.primitives import INT64, pointer, prefetch, stack_words
from optrules.cpu.system import TYPE, next_in_dict
from optrules.torch.dtensors import is_dtensor, local_memory

_DICT, _ENTRIES = id(dict), TYPE + 3  # The word at which a dict has the address of its entries.


class Contents:
    """`slots` has the keys of each parameter's slots. The values of any others may change."""

    def __init__(
        self, state: Mapping[Any, Any], slots: Mapping[torch.Tensor, Collection[str]]
    ) -> None:
        self._keys = list[object]()  # They are kept, so that no other object can take an address.
        words = list[int]()
        for owner, values in state.items():
            keys = list(dict.keys(values)) if isinstance(values, dict) else []
            self._keys += [owner, *keys]
            words += [id(owner), *(x for k in keys for x in (id(k), k in slots.get(owner, ())))]
        self._words = (ctypes.c_int64 * (len(words) + 1))(*words)
        # These are borrowed from the state, so they are good only just after a `_gather`.
        self._slots = (ctypes.py_object * words.count(True))()
        self._is_sharded = any(map(is_dtensor, slots))
        # What another kind of mapping holds cannot be read, so it always counts as changed.
        is_readable = all(isinstance(state.get(owner, {}), dict) for owner in slots)
        self._fingerprints = self._read(state) if is_readable else None

    def are_those_of(self, state: Mapping[Any, Any]) -> bool:
        return (found := self._read(state)) is not None and found == self._fingerprints

    def _read(self, state: Mapping[Any, Any]) -> object:
        if not _compiled_gather()(id(state), self._words, self._slots):
            return None
        table = ctypes.addressof(self._slots), len(self._slots)
        found = None if self._is_sharded else addresses_and_forms(torch.Tensor, *table)
        return found or fingerprints(list(map(local_memory, self._slots[:])))


def _gather(state: int, words: int, found: int) -> bool:
    """Fill a table with the slots, and return whether the keys were as expected.

    The words are each owner, followed by each of its keys and whether that is a slot's, and then 0.
    """
    outer, inner, expected = stack_words(3), stack_words(3), pointer(words, INT64)
    of_state, of_slots, i, count = pointer(outer, INT64), pointer(inner, INT64), 0, 0
    of_state[0] = 0  # Each has a position in its dict, a key and a value.
    while next_in_dict(state, outer, outer + 8, outer + 16):
        # In this short loop, the waits for memory overlap.
        if pointer(of_state[2], INT64)[TYPE] == _DICT:
            prefetch(pointer(of_state[2], INT64)[_ENTRIES], 192)
    of_state[0] = 0
    while next_in_dict(state, outer, outer + 8, outer + 16):
        if of_state[1] != expected[i]:
            return False
        of_slots[0], i = 0, i + 1
        while next_in_dict(of_state[2], inner, inner + 8, inner + 16):
            if of_slots[1] != expected[i]:
                return False
            if expected[i + 1] == 1:
                pointer(found, INT64)[count] = of_slots[2]
                count += 1
            i += 2
    return expected[i] == 0


@cache
def _compiled_gather() -> Callable[..., int]:
    """This kind of call keeps the GIL."""
    kinds = ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p
    return ctypes.PYFUNCTYPE(*kinds)(compiled(_gather))
