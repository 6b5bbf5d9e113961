"""A run's state as a dict of arrays."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optrules.defining.kinds import Flag
from optrules.graph import Shape
from optrules.records.entries import Entry, InGenerator
from optrules.records.record import Record
from optrules.released.counts import with_own_counts
from optrules.released.records import is_newer
from optrules.runs.finding import named_entries, records
from optrules.runs.model_state import PREFIX, model_entries
from optrules.runs.races import require_idle, undisturbed
from optrules.runs.recoding import as_offered
from optrules.stacks.stack import enclosing_clock

GROUP = "group:"  # Starts the names of the options in a torch optimizer's parameter groups.


@dataclass
class LoadReport:
    """The names of entries, by what became of them, and the `extra` that `save` was given."""

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    extra: Any = None


class Match(NamedTuple):
    """`sources` names the value for each entry that gets one. The `fresh` ones start again."""

    report: LoadReport
    sources: dict[Entry, str]
    fresh: list[Entry]


class _Averaged(dict[str, np.ndarray]):
    """A state dict whose parameters are averages."""


def state_dict(updates: object) -> dict[str, np.ndarray]:
    """Copies of the parameters and of the optimizer's state, one for each parameter and slot.

    A compiled function also gives the other shared variables that it updates.
    """
    found = records(updates)
    with undisturbed(found, "state_dict"):
        state = {name: entry.read().copy() for name, entry in entries_of(updates).items()}
    return _Averaged(state) if any(record.averaging for record in found) else state


def load_state_dict(
    updates: object, state: Mapping[str, ArrayLike], *, strict: bool = True
) -> LoadReport:
    """Check all of `state`, and then write it to the parameters and the optimizer's state.

    With `strict=False`, it loads the entries whose name, shape and dtype match.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict, not a {type(state).__name__}.")
    strict = Flag().clean(strict, "strict")
    with loading(updates, state):
        found, entries, values = records(updates), entries_of(updates), {}
        for name, value in state.items():
            values[name] = np.asarray(value)
            # Lists and Python's numbers have no dtype of their own.
            untyped = name in entries and not hasattr(value, "dtype")
            if untyped and np.can_cast(values[name].dtype, entries[name].dtype, "same_kind"):
                values[name] = values[name].astype(entries[name].dtype)
        forms = {name: (str(x.dtype), x.shape) for name, x in values.items()}
        match = matched(found, entries, forms, strict, "The state", isinstance(state, _Averaged))
        restore(found, match, lambda name, entry: entry.write(values[name]))
    return match.report


def reset(updates: object) -> None:
    """Put the optimizer's state back to its start. The parameters stay as they are."""
    found = records(updates)
    require_idle(found, "reset")
    for record in found:
        _restart(record.entries)
        record.restored = True


def entries_of(updates: object) -> dict[str, Entry]:
    found = records(updates)
    own = getattr(updates, "optrules_entries", {})
    return named_entries(found) | model_entries(updates, found) | own


def loading(updates: object, names: Collection[str]) -> AbstractContextManager[object]:
    """A torch optimizer first makes room for the entries of these names."""
    return getattr(updates, "optrules_loading", nullcontext)(names)


def matched(
    found: list[Record],
    entries: Mapping[str, Entry],
    forms: Mapping[str, tuple[str, Shape]],
    strict: bool,
    source: str,
    holds_averages: bool,
    optional: Collection[str] = (),
) -> Match:
    """Compare the run's entries with `forms`, the dtype and shape of each value on offer."""
    if any(record.averaging for record in found):
        raise ValueError("Load outside `with averaged(...)`, which puts the old parameters back.")
    if holds_averages and strict:
        raise ValueError(
            f"{source} was made inside `averaged`, so its parameters are the averages and training "
            "cannot resume from it. Pass strict=False to load them for evaluation."
        )
    entries = as_offered(entries, forms)
    offered = with_own_counts(found, entries, forms)
    for name in entries.keys() - offered.keys():  # A group that was frozen joins the schedule.
        if (clock := enclosing_clock(name)) in offered and not strict:
            offered[name] = offered[clock]
    left_out = [x for x in offered if x.startswith(GROUP) and not strict]
    # The groups' options belong to one run, and mean nothing to a function.
    if not strict or not all(any(x.startswith(GROUP) for x in xs) for xs in (entries, offered)):
        entries = {name: x for name, x in entries.items() if not name.startswith(GROUP)}
        offered = {name: x for name, x in offered.items() if not name.startswith(GROUP)}
    report = LoadReport(unexpected=[name for name in offered if name not in entries])
    report.missing = [name for name in entries if name not in offered and not is_newer(name)]
    faults = {
        name: f"{name} is {_form(*forms[offered[name]])}, not {_form(x.dtype, x.shape)}"
        for name, x in entries.items()
        if name in offered and forms[offered[name]] != (x.dtype, x.shape)
    }
    # A new head keeps nothing of the old one, although a step count fits any shape.
    replaced = {(entries[name].label, entries[name].scope) for name in faults}
    for name, x in entries.items():
        if name in offered:
            is_replaced = x.label and replaced & {(x.label, ""), (x.label, x.scope)}
            fits = name not in faults and not is_replaced
            (report.loaded if fits else report.mismatched).append(name)
    fresh = _never_stepped(entries, offered)
    optional = {*optional, *fresh}
    faults |= {name: f"{name} is missing" for name in report.missing if name not in optional}
    faults |= {name: f"{name} is unexpected" for name in report.unexpected}
    # One run's file may go to another function, and older files hold no model state.
    lesser = [faults.pop(name) for name in list(faults) if name.startswith((PREFIX, GROUP))]
    if faults and strict:
        listed = "; ".join(faults.values())
        raise ValueError(
            f"{source} does not fit these updates, so nothing was loaded: {listed}. "
            "Pass strict=False to load the entries that fit."
        )
    if lesser and strict and any(name.startswith((PREFIX, GROUP)) for name in offered):
        warnings.warn(
            f"Some of the model's own state was not loaded: {'; '.join(lesser)}. To resume "
            "exactly, load into a function that is built as the saved one was.",
            stacklevel=3,
        )
    report.unexpected += left_out
    sources = {entries[name]: offered[name] for name in report.loaded}
    return Match(report, sources, [entries[name] for name in fresh])


def restore(found: list[Record], match: Match, fill: Callable[[str, Entry], None]) -> None:
    """Have `fill` write each entry from the value of the name that it is given."""
    require_idle(found, "a load")
    # Only a generator can still refuse its value, so those go first.
    for entry in sorted(match.sources, key=lambda x: not isinstance(x, InGenerator)):
        fill(match.sources[entry], entry)
    _restart(match.fresh)
    for record in found:
        _restart(entry for entry in record.entries if not entry.saved)
        record.restored = True


def _never_stepped(entries: Mapping[str, Entry], offered: Collection[str]) -> list[str]:
    """The state of parameters that a run saved with none, because they were frozen."""
    state = {name: x.label for name, x in entries.items() if x.slot and x.label}
    stepped = {label for name, label in state.items() if name in offered}
    frozen = {x.label for name, x in entries.items() if not x.slot and name in offered} - stepped
    return [name for name, label in state.items() if stepped and label in frozen]


def _restart(entries: Iterable[Entry]) -> None:
    for entry in entries:
        entry.restart()


def _form(dtype: str, shape: Shape) -> str:
    return f"{dtype} of shape {shape}"
