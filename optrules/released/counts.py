"""Reads state from before each parameter had its own step count."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from optrules.records.entries import Entry
from optrules.records.record import Record


def with_own_counts(
    found: list[Record], entries: Mapping[str, Entry], saved: Collection[str]
) -> dict[str, str]:
    """The names that `saved` would have now, each with the saved name of its value.

    A scalar that the whole model shared, such as the step count, goes to each parameter.
    """
    offered = {name: name for name in saved}
    if any(".own_t[" in name for name in saved):
        return offered
    names, uses = {entry: name for name, entry in entries.items()}, Counter[str]()
    for record in found:
        own = [x for x in record.entries if x in names and x.label]
        shared = {x: _shared_name(x) for x in own if x.slot and not x.shape}
        uses.update(set(shared.values()))
        sources = {x: f"{old}@{uses[old]}" if uses[old] > 1 else old for x, old in shared.items()}
        sources = {x: old for x, old in sources.items() if old in saved and names[x] not in saved}
        # For each parameter and layer, which of its other entries were saved.
        kept: dict[tuple[str | None, str], list[bool]] = defaultdict(list)
        for x in (x for x in own if x not in sources):
            kept[x.label, x.scope].append(names[x] in saved)
        for x, old in sources.items():
            if old not in entries:
                offered.pop(old, None)
            if all(any(kept[x.label, scope] or [True]) for scope in ("", x.scope)):
                offered[names[x]] = old
        # `muon` once gave Adam's step, with its second moment, to a tensor of more than two axes.
        for x in own:
            if x.scope.rpartition(".")[2] == "muon" and len(x.shape) > 2:
                offered.pop(f"{x.scope}.v[{x.label}]", None)
    return offered


def _shared_name(entry: Entry) -> str:
    return str(entry.slot).replace(".own_t", ".t")
