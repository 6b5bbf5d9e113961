"""Compiles functions to native code, cached on disk beside PyTensor's own Numba functions."""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Protocol

import numba
from pytensor import config

# For functions that only native code calls.
internal = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


class NativeFunction(Protocol):
    address: int


def c_function(function: Callable[..., int | None], signature: str) -> NativeFunction:
    try:
        from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS
    except ImportError:  # It is private. Numba's own cache would miss edits to other modules.
        cached = False
    else:
        CACHED_SRC_FUNCTIONS[function], cached = cache_key(""), config.numba__cache
    return numba.cfunc(signature, cache=cached, error_model="numpy")(function)


def cache_key(text: str) -> str:
    """A key for `text` that also changes with any edit to this back end."""
    return sha256(_back_end_digest() + text.encode()).hexdigest()


@cache
def _back_end_digest() -> bytes:
    modules = sorted(files(__package__).iterdir(), key=lambda module: module.name)
    return sha256(b"".join(m.read_bytes() for m in modules if m.name.endswith(".py"))).digest()
