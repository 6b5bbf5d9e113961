"""Finds the records behind updates, a compiled function, an `Optimizer` or a PyMC fit."""

from collections import Counter
from collections.abc import Iterable, Mapping

from optrules.records.entries import Entry
from optrules.records.record import Record


def attached(variables: Iterable[object]) -> list[Record]:
    tags = (variable.tag for variable in variables if hasattr(variable, "tag"))
    found = {tag.optrules_record for tag in tags if hasattr(tag, "optrules_record")}
    return sorted(found, key=lambda record: (sorted(record.labels), record.made_at))


def records(updates: object) -> list[Record]:
    """One for each call of a rule that went into them, in the order of their parameters' names."""
    if hasattr(updates, "optrules_records"):  # An optimizer, or an approximation from `fit`.
        if not updates.optrules_records:
            raise TypeError("This approximation was last fitted with another library's rule.")
        return updates.optrules_records
    if hasattr(updates, "refine") and (fitted := getattr(updates, "state", None)):
        updates = fitted.step  # That of a PyMC inference.
    variables: Iterable[object] = (
        updates if isinstance(updates, Mapping) else getattr(updates, "get_shared", tuple)()
    )
    held = set(variables)
    found = attached(held)
    if not found:
        raise TypeError(
            "Give the updates that an optrules rule returned, a function compiled from them, an "
            "Optimizer, or an approximation from optrules.fit. "
            f"This {type(updates).__name__} holds no optrules state."
        )
    entries = [entry for record in found for entry in record.entries]
    frozen = {x for record in found for x in record.frozen}
    for entry in (x for x in entries if x not in frozen):
        if (
            entry.slot is None
            and not isinstance(updates, Mapping)
            and getattr(entry, "variable", None) not in held
        ):
            raise ValueError(
                f"This function does not hold the parameter {entry.name} that its updates were "
                "built for. After swapping variables, call the rule again."
            )
    return found


def named_entries(found: list[Record]) -> dict[str, Entry]:
    """What a checkpoint holds. A name that is taken gets "@2", "@3" and so on."""
    entries: dict[str, Entry] = {}
    uses: Counter[str] = Counter()
    seen = set()
    for entry in (entry for record in found for entry in record.entries):
        # Several rules may train one parameter.
        identity = entry if entry.slot else getattr(entry, "variable", entry)
        if identity not in seen and entry.saved:
            seen.add(identity)
            name = entry.name
            while name in entries or name == "__metadata__":  # safetensors keeps that name.
                uses[entry.name] += 1
                name = f"{entry.name}@{uses[entry.name] + 1}"
            entries[name] = entry
    return entries
