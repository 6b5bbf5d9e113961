"""Tells whether `optimizer.state` still holds the same objects, without touching any of them."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cache
from itertools import chain

from optrules.cpu.native import compiled
from optrules.cpu.primitives import INT64, pointer, stack_words
from optrules.cpu.system import next_in_dict


class Contents:
    """Each parameter in `state` as it is now, followed by its keys and values."""

    def __init__(self, state: Mapping[object, object]) -> None:
        # They are kept, so that no other object can take one's address.
        self._objects = list[object]()
        for key, slots in state.items():
            self._objects += chain([key], *(slots.items() if isinstance(slots, Mapping) else ()))
        self._addresses = (ctypes.c_int64 * (len(self._objects) + 1))(*map(id, self._objects))

    def are_those_of(self, state: Mapping[object, object]) -> bool:
        return isinstance(state, dict) and bool(_compiled_match()(id(state), self._addresses))


def _match(state: int, addresses: int) -> bool:
    """The addresses end with 0."""
    outer, inner, expected = stack_words(3), stack_words(3), pointer(addresses, INT64)
    of_state, of_slots, i = pointer(outer, INT64), pointer(inner, INT64), 0
    of_state[0] = 0  # Each has a position in its dict, a key and a value.
    while next_in_dict(state, outer, outer + 8, outer + 16):
        if of_state[1] != expected[i]:
            return False
        of_slots[0], i = 0, i + 1
        while next_in_dict(of_state[2], inner, inner + 8, inner + 16):
            if of_slots[1] != expected[i] or of_slots[2] != expected[i + 1]:
                return False
            i += 2
    return expected[i] == 0


@cache
def _compiled_match() -> Callable[..., int]:
    """This kind of call keeps the GIL."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(compiled(_match))
