"""Notices a step that runs on another thread while a run's state is read or written."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pytensor.compile import Function

from optrules.records.record import Record
from optrules.runs.finding import attached


def counters(found: list[Record]) -> list[bytes]:
    """The whole-model state. Any call that changes something else changes this too."""
    entries = (entry for record in found for entry in record.entries)
    return [x.read().tobytes() for x in entries if x.label is None and x.shape == ()]


@contextmanager
def undisturbed(found: list[Record], action: str) -> Iterator[None]:
    """Raise if a step overlaps this block, which only reads."""
    require_idle(found, action)
    before = counters(found)
    yield
    require_idle(found, action)
    if counters(found) != before:
        raise _race(action)


def require_idle(found: list[Record], action: str) -> None:
    """A call that is under way may have written some of its updates and not the counters."""
    for thread, top in sys._current_frames().items():
        if thread == threading.get_ident():
            continue
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is Function.__call__.__code__:
                inputs = frame.f_locals["self"].maker.inputs
                if set(found) & set(attached(x.variable for x in inputs if x.update is not None)):
                    raise _race(action)


def _race(action: str) -> RuntimeError:
    return RuntimeError(
        f"Another thread took a step during {action}, which would mix the values of several steps. "
        "Call it between steps, or hold a lock around both."
    )
