"""Swaps averaged weights in for evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from optrules.core.entries import Entry, averages, entries
from optrules.gpu import Optimizer


@contextmanager
def averaged(updates: Any) -> Iterator[None]:
    """Inside this block, the parameters are the averages that `ema` or `lookahead` keeps.

    It takes the updates, a function compiled from them, or a `gpu.Optimizer`. Do not train inside.
    """
    if isinstance(updates, Optimizer):
        with updates._averaged():
            yield
        return
    found: list[tuple[Entry, Entry]] = averages(entries(updates))
    values: dict[Any, Any] = {x.param: x.get() for x, weight in found if weight.get() > 0}
    live = {p: p.get_value(borrow=True) for p in values}
    try:
        for p, value in values.items():
            p.set_value(value, borrow=True)
        yield
    finally:
        for p, value in live.items():
            p.set_value(value, borrow=True)
