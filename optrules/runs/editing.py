"""Updates for a second function, which changes a wrapper's state between steps."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt

from optrules.calling.arguments import read_arguments
from optrules.calling.updates import Updates
from optrules.graph import Tensor
from optrules.graph.precision import as_given, as_update, settle, wide_literals
from optrules.records.entries import Entry, InVariable
from optrules.runs.finding import records
from optrules.stacks.parameters import labelled, shared_parameters


def edit_state(
    updates: object, owner: Any, loss_or_grads: object, edit: Callable[..., None]
) -> Updates:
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
        variables = {
            x.name: x.variable for x in record.entries if isinstance(x, InVariable) and not x.slot
        }
        model = shared_parameters(labelled(variables))
        trained = [p for p in model if p.label in layer.labels]
        grads = read_arguments(loss_or_grads, model, trained, None).grads
        entries = record.within(layer.scope)
        written: dict[InVariable, Tensor] = {}
        of_params = {
            p.variable: _Slots(layer.scope, p.label, entries, written, {}) for p in trained
        }
        state = _Slots(layer.scope, None, entries, written, of_params)
        with wide_literals():
            edit(list(of_params), [as_given(grads[p.position]) for p in trained], state)
        for x, value in written.items():
            new[x.variable] = as_update(
                x.variable, x.within(new.get(x.variable, x.variable), value)
            )
    return new


@dataclass
class _Slots:
    """The slots that a layer has for one parameter, or for the model, as attributes."""

    _scope: str
    _label: str | None
    _entries: list[Entry]
    _written: dict[InVariable, Tensor]
    _of_params: "dict[Tensor, _Slots]"

    def __getitem__(self, p: Tensor) -> "_Slots":
        return self._of_params[p]

    def __getattr__(self, name: str) -> Tensor:
        entry = self._entry(name)
        return self._written.get(entry, as_given(entry.tensor))

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dataclass_fields__:
            super().__setattr__(name, value)
        else:
            entry, tensor = self._entry(name), settle(pt.as_tensor(value))
            self._written[entry] = pt.broadcast_to(tensor, entry.shape).astype(entry.dtype)

    def _entry(self, name: str) -> InVariable:
        slot = f"{self._scope}.{name}"
        for entry in self._entries:
            if entry.slot == slot and entry.label == self._label:
                if entry.codec or not isinstance(entry, InVariable):
                    raise TypeError(f"{slot} is held in low precision, so it cannot be edited.")
                return entry
        raise AttributeError(f"The step of {self._scope} has no slot {name!r} here.")
