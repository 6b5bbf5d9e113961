"""A run's state as a dict of arrays."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optrules.core.entries import Entry, InGenerator
from optrules.core.kinds import Flag
from optrules.core.record import Record
from optrules.graph import Shape
from optrules.runs.finding import is_passing, named_entries, records


@dataclass
class LoadReport:
    """The names of entries, by what became of them, and the `extra` that `save` was given."""

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    extra: Any = None


def state_dict(updates: Any) -> dict[str, np.ndarray]:
    """Copies of the parameters and of the optimizer's state, one for each parameter and slot."""
    return {name: entry.read().copy() for name, entry in named_entries(records(updates)).items()}


def load_state_dict(updates: Any, state: Mapping[str, Any], *, strict: bool = True) -> LoadReport:
    """Check all of `state`, and then write it to the parameters and the optimizer's state.

    With `strict=False`, it loads the entries whose name, shape and dtype match.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict, not a {type(state).__name__}.")
    found, strict = records(updates), Flag().clean(strict, "strict")
    entries, values = named_entries(found), {}
    for name, value in state.items():
        values[name] = np.asarray(value)
        # Lists and Python's numbers have no dtype of their own.
        untyped = name in entries and not hasattr(value, "dtype")
        if untyped and np.can_cast(values[name].dtype, entries[name].dtype, "same_kind"):
            values[name] = values[name].astype(entries[name].dtype)
    forms = {name: (str(x.dtype), x.shape) for name, x in values.items()}
    return restore(found, forms, lambda name: values[name].copy(), strict, "The state")


def reset(updates: Any) -> None:
    """Put the optimizer's state back to its start. The parameters stay as they are."""
    _restart(entry for record in records(updates) for entry in record.entries)


def restore(
    found: list[Record],
    forms: Mapping[str, tuple[str, Shape]],
    fetch: Callable[[str], np.ndarray],
    strict: bool,
    source: str,
) -> LoadReport:
    """`forms` has the dtype and shape of each value that `fetch` can give."""
    if any(record.averaging for record in found):
        raise ValueError("Load outside `with averaged(...)`, which puts the old parameters back.")
    entries = named_entries(found)
    report, faults = LoadReport(unexpected=[name for name in forms if name not in entries]), []
    for name, entry in entries.items():
        if name not in forms:
            report.missing.append(name)
        elif forms[name] != (entry.dtype, entry.shape):
            report.mismatched.append(name)
            faults.append(f"{name} is {_form(*forms[name])}, not {_form(entry.dtype, entry.shape)}")
        else:
            report.loaded.append(name)
    faults += [f"{name} is missing" for name in report.missing]
    faults += [f"{name} is unexpected" for name in report.unexpected]
    if faults and strict:
        raise ValueError(
            f"{source} does not fit these updates, so nothing was loaded: {'; '.join(faults)}. "
            "Pass strict=False to load the entries that fit."
        )
    # Only a generator can still refuse its value, so those go first.
    for name in sorted(report.loaded, key=lambda name: not isinstance(entries[name], InGenerator)):
        entries[name].write(fetch(name))
    _restart(entry for record in found for entry in record.entries if is_passing(entry))
    return report


def _restart(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.start is not None:
            entry.write(entry.start.copy())


def _form(dtype: str, shape: Shape) -> str:
    return f"{dtype} of shape {shape}"
