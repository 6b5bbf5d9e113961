"""What users keep in `optimizer.state` beside the rule's slots. A state dict carries it along."""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch

from optrules.torch.slot_names import is_slot_name

State = dict[Any, Any]


def slots_and_notes(
    saved: Mapping[Any, Any], owners: Collection[object], is_foreign: bool = False
) -> tuple[State, State]:
    """Split a state dict's `state`. Only the keys in `owners` have slots.

    If it `is_foreign`, a parameter with no slot that we know has another rule's, and not notes.
    """
    slots: State = {}
    notes = {key: x for key, x in saved.items() if key not in owners}
    for owner in (x for x in saved if x in owners):
        is_unknown = is_foreign and not any(map(is_slot_name, saved[owner]))
        for key, value in saved[owner].items():
            (slots if is_unknown or is_slot_name(key) else notes).setdefault(owner, {})[key] = value
    return slots, notes


def put_notes(state: MutableMapping[Any, Any], notes: State) -> None:
    """As in torch, a parameter's tensors go to its device."""
    for owner, given in notes.items():
        if torch.is_tensor(owner):
            given = {k: x.to(owner.device) if torch.is_tensor(x) else x for k, x in given.items()}
        if isinstance(state.get(owner), dict):
            state[owner].update(given)
        else:
            state[owner] = given
