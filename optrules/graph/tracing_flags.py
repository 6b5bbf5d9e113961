"""PyTensor's flags as a rule needs them, in the thread that traces it and no other.

PyTensor reads `floatX` for every Python number, from one object for the whole process. So while
any thread traces, that object's class is a subclass that asks which thread is reading.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pytensor import config

# Recording where each of thousands of nodes was made would take longer than making them.
_FLAGS = {"floatX": "float64", "cast_policy": "numpy+floatX", "traceback__limit": 0}

_tracing = ContextVar("tracing", default=False)
_Config = type(config)
_lock = threading.Lock()
_users = 0


def _by_thread(name: str, value: object) -> property:
    flag = getattr(_Config, name)
    return property(lambda x: value if _tracing.get() else flag.__get__(x, _Config), flag.__set__)


_ByThread = type("ByThread", (_Config,), {x: _by_thread(x, value) for x, value in _FLAGS.items()})


@contextmanager
def tracing_flags(on: bool = True) -> Iterator[None]:
    """Make Python numbers float64 and int64 in new expressions. Off, the user's flags hold."""
    _count(1)
    token = _tracing.set(on)
    try:
        yield
    finally:
        _tracing.reset(token)
        _count(-1)


def _count(change: int) -> None:
    global _users
    with _lock:
        _users += change
        config.__class__ = _ByThread if _users else _Config
