"""Swaps averaged weights in for evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from optrules.core.entries import Entry
from optrules.core.record import Record
from optrules.runs.finding import records


@contextmanager
def averaged(updates: Any) -> Iterator[None]:
    """Inside this block, the parameters are the averages that the rule keeps.

    `ema`, `lookahead` and `schedule_free_adamw` keep them. Do not train inside it.
    """
    rules = records(updates)
    found = [each for record in rules for each in _averages(record)]
    if not found:
        raise ValueError("These updates keep no average. Wrap the rule in ema or lookahead.")
    # An average is not yet set while its weight is 0.
    swaps = [(p, average, p.read().copy()) for p, average, weight in found if weight.read() > 0]
    before = [record.averaging for record in rules]
    try:
        for record in rules:
            record.averaging = True
        for p, average, _ in swaps:
            p.write(average.read().copy())
        yield
    finally:
        for p, _, live in swaps:
            p.write(live)
        for record, averaging in zip(rules, before, strict=True):
            record.averaging = averaging


def _averages(record: Record) -> Iterator[tuple[Entry, Entry, Entry]]:
    """Each parameter that has them, with the `average` and `weight` of its outermost wrapper."""
    entries = {(entry.slot, entry.label): entry for entry in record.entries}
    left = {entry.label: entry for entry in record.entries if entry.slot is None}
    for place in record.places:
        for label in place.labels:
            average, weight = (
                entries.get((f"{place.scope}.{x}", label)) for x in ("average", "weight")
            )
            if average and weight and label in left:
                yield left.pop(label), average, weight
