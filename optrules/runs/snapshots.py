"""A run's state as a dict of arrays."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optrules.core.entries import Entry, InGenerator
from optrules.core.kinds import Flag
from optrules.core.record import Record
from optrules.graph import Shape
from optrules.released.roles import is_newer
from optrules.runs.finding import named_entries, records
from optrules.runs.model_state import PREFIX, model_entries
from optrules.runs.races import require_idle, undisturbed


@dataclass
class LoadReport:
    """The names of entries, by what became of them, and the `extra` that `save` was given."""

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    extra: Any = None


class _Averaged(dict[str, np.ndarray]):
    """A state dict whose parameters are averages."""


def state_dict(updates: Any) -> dict[str, np.ndarray]:
    """Copies of the parameters and of the optimizer's state, one for each parameter and slot.

    A compiled function also gives the other shared variables that it updates.
    """
    found = records(updates)
    with undisturbed(found, "state_dict"):
        state = {name: entry.read().copy() for name, entry in entries_of(updates).items()}
    return _Averaged(state) if any(record.averaging for record in found) else state


def load_state_dict(updates: Any, state: Mapping[str, Any], *, strict: bool = True) -> LoadReport:
    """Check all of `state`, and then write it to the parameters and the optimizer's state.

    With `strict=False`, it loads the entries whose name, shape and dtype match.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict, not a {type(state).__name__}.")
    found, strict = records(updates), Flag().clean(strict, "strict")
    entries, values = entries_of(updates), {}
    for name, value in state.items():
        values[name] = np.asarray(value)
        # Lists and Python's numbers have no dtype of their own.
        untyped = name in entries and not hasattr(value, "dtype")
        if untyped and np.can_cast(values[name].dtype, entries[name].dtype, "same_kind"):
            values[name] = values[name].astype(entries[name].dtype)
    forms = {name: (str(x.dtype), x.shape) for name, x in values.items()}
    report = matched(found, entries, forms, strict, "The state", isinstance(state, _Averaged))
    restore(found, entries, report.loaded, lambda name, entry: entry.write(values[name]))
    return report


def reset(updates: Any) -> None:
    """Put the optimizer's state back to its start. The parameters stay as they are."""
    found = records(updates)
    require_idle(found, "reset")
    for record in found:
        _restart(record.entries)
        record.restored = True


def entries_of(updates: Any) -> dict[str, Entry]:
    found = records(updates)
    return named_entries(found) | model_entries(updates, found)


def matched(
    found: list[Record],
    entries: Mapping[str, Entry],
    forms: Mapping[str, tuple[str, Shape]],
    strict: bool,
    source: str,
    holds_averages: bool,
    optional: Collection[str] = (),
) -> LoadReport:
    """Compare the run's entries with `forms`, the dtype and shape of each value on offer."""
    if any(record.averaging for record in found):
        raise ValueError("Load outside `with averaged(...)`, which puts the old parameters back.")
    if holds_averages and strict:
        raise ValueError(
            f"{source} was made inside `averaged`, so its parameters are the averages and training "
            "cannot resume from it. Pass strict=False to load them for evaluation."
        )
    report, faults = LoadReport(unexpected=[name for name in forms if name not in entries]), {}
    for name, entry in entries.items():
        if name not in forms:
            if not is_newer(name):
                report.missing.append(name)
        elif forms[name] != (entry.dtype, entry.shape):
            report.mismatched.append(name)
            faults[name] = f"{name} is {_form(*forms[name])}, not {_form(entry.dtype, entry.shape)}"
        else:
            report.loaded.append(name)
    faults |= {name: f"{name} is missing" for name in report.missing if name not in optional}
    faults |= {name: f"{name} is unexpected" for name in report.unexpected}
    # One run's file may go to another function, and older files hold no model state.
    lesser = [faults.pop(name) for name in list(faults) if name.startswith(PREFIX)]
    if faults and strict:
        listed = "; ".join(faults.values())
        raise ValueError(
            f"{source} does not fit these updates, so nothing was loaded: {listed}. "
            "Pass strict=False to load the entries that fit."
        )
    if lesser and strict and any(name.startswith(PREFIX) for name in forms):
        warnings.warn(
            f"Some of the model's own state was not loaded: {'; '.join(lesser)}. To resume "
            "exactly, load into a function that is built as the saved one was.",
            stacklevel=3,
        )
    return report


def restore(
    found: list[Record],
    entries: Mapping[str, Entry],
    names: list[str],
    fill: Callable[[str, Entry], None],
) -> None:
    """Have `fill` write each of the named entries."""
    require_idle(found, "a load")
    # Only a generator can still refuse its value, so those go first.
    for name in sorted(names, key=lambda name: not isinstance(entries[name], InGenerator)):
        fill(name, entries[name])
    for record in found:
        _restart(entry for entry in record.entries if not entry.saved)
        record.restored = True


def _restart(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.start is not None:
            entry.write(entry.start)


def _form(dtype: str, shape: Shape) -> str:
    return f"{dtype} of shape {shape}"
