"""Swaps averaged weights in for evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager

from optrules.records.entries import Entry
from optrules.records.record import Record
from optrules.runs.finding import records
from optrules.runs.races import counters
from optrules.state.roles import Average


@contextmanager
def averaged(updates: object) -> Iterator[None]:
    """Inside this block, the parameters are the averages that the rule keeps.

    They are the slots that are declared as an `Average`, and the outermost if there are several.
    Before the first step it changes nothing. Do not train or load inside it.
    """
    rules = records(updates)
    found = [each for record in rules for each in _averages(record)]
    if not found:
        raise ValueError(
            "These updates keep no average. Wrap the rule in one that does, such as ema."
        )
    # An average is not yet set while its weight is 0.
    swaps = [(p, average, p.read().copy()) for p, average, weight in found if weight.read() > 0]
    before, counted = [record.averaging for record in rules], counters(rules)
    try:
        for record in rules:
            record.averaging = True
        for p, average, _ in swaps:
            p.write(average.read())
        yield
    finally:
        for p, _, live in swaps:
            p.write(live)
        for record, averaging in zip(rules, before, strict=True):
            record.averaging = averaging
    if counters(rules) != counted:
        raise RuntimeError(
            "The optimizer's state changed inside `averaged`, and the parameters have now been put "
            "back, so the two no longer agree. Step and reset outside the block."
        )


def _averages(record: Record) -> Iterator[tuple[Entry, Entry, Entry]]:
    """Each parameter that has them, with the average and the weight of its outermost layer."""
    entries = {(entry.slot, entry.label): entry for entry in record.entries}
    left = {entry.label: entry for entry in record.entries if entry.slot is None}
    for place in record.places:
        for entry in record.within(place.scope):
            if isinstance(entry.role, Average) and entry.label in left:
                weight = entries.get((f"{place.scope}.{entry.role.weight}", entry.label))
                if weight is None or weight.shape != ():
                    raise ValueError(
                        f"{entry.name} is declared as Average({entry.role.weight!r}), but the "
                        "parameter has no scalar slot of that name."
                    )
                yield left.pop(entry.label), entry, weight
