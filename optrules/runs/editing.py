"""Updates for a second function, which changes a wrapper's state between steps."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt

from optrules.calling.arguments import read_arguments
from optrules.calling.updates import Updates
from optrules.graph import Tensor
from optrules.graph.precision import as_given, as_update, settle, wide_literals
from optrules.records.entries import Coded
from optrules.runs.finding import records
from optrules.stacks.parameters import labelled, shared_parameters


def edit_state(updates: Any, owner: Any, loss_or_grads: Any, edit: Callable[..., None]) -> Updates:
    """Updates that run `edit(params, grads, state)` on the state that `owner` has in `updates`.

    `owner` is a rule or a wrapper, and `state` is as a wrapper's. `edit` assigns to slots that the
    step already has.
    """
    found = [(x, layer) for x in records(updates) for layer in x.places]
    found = [(x, layer) for x, layer in found if layer.name == owner.__name__]
    if not found:
        raise ValueError(f"This needs the updates that {owner.__name__} returned, after the loss.")
    new: Updates = OrderedDict()
    for record, layer in found:
        entries: Any = {(x.slot, x.label): x for x in record.entries}
        model = shared_parameters(labelled({x: entries[None, x].variable for x in record.labels}))
        trained = [p for p in model if p.label in layer.labels]
        grads = read_arguments(loss_or_grads, model, trained, None).grads
        labels = {p.variable: p.label for p in trained}
        written: dict[Any, Tensor] = {}
        with wide_literals():
            state = _Saved(entries, written, layer.scope, None, labels)
            edit(list(labels), [as_given(grads[p.position]) for p in trained], state)
        for x, value in written.items():
            new[x.variable] = as_update(
                x.variable, x.within(new.get(x.variable, x.variable), value)
            )
    return new


class _Saved:
    """Reads and assigns as `State` does, on entries that exist."""

    def __init__(self, *where: Any) -> None:
        vars(self)["_where"] = where

    def __getitem__(self, p: Tensor) -> "_Saved":
        entries, written, scope, _, labels = self._where
        return _Saved(entries, written, scope, labels[p], {})

    def __getattr__(self, name: str) -> Tensor:
        entry, written = self._find(name)
        return written[entry] if entry in written else as_given(entry.tensor)

    def __setattr__(self, name: str, value: Any) -> None:
        entry, written = self._find(name)
        written[entry] = pt.broadcast_to(settle(pt.as_tensor(value)), entry.shape).astype(
            entry.dtype
        )

    def _find(self, name: str) -> tuple[Any, dict[Any, Tensor]]:
        entries, written, scope, label, _ = self._where
        if (f"{scope}.{name}", label) not in entries:
            raise AttributeError(f"The step of {scope} has no slot {name!r} here.")
        if isinstance(entries[f"{scope}.{name}", label], Coded):
            raise TypeError(f"{scope}.{name} is held in low precision, so it cannot be edited.")
        return entries[f"{scope}.{name}", label], written
