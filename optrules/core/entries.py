"""Finds a step's state again from its updates, or from a function compiled from them.

Each state variable carries a list of the slots in it, so merging or pickling loses nothing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optrules.core.state import Store
from optrules.graph import Shape, Tensor


class Entry(NamedTuple):
    """A slot, which lies `offset` elements into `variable`. `order` is when it was first used."""

    name: str
    param: Tensor | None
    variable: Tensor
    offset: int
    shape: Shape
    order: int

    def get(self) -> np.ndarray:
        flat = np.asarray(self.variable.get_value(borrow=True)).reshape(-1)
        return flat[self.offset :][: math.prod(self.shape)].reshape(self.shape).copy()


def label(store: Store) -> None:
    for order, slot in enumerate(store.slots.values()):
        variable, shape, _, _, offset = slot.region
        entry = Entry(
            slot.name, slot.param and slot.param.variable, variable, offset or 0, shape, order
        )
        vars(variable.tag).setdefault("optrules_entries", []).append(entry)


def entries(updates: Any) -> list[Entry]:
    if not isinstance(updates, Mapping) and not hasattr(updates, "get_shared"):
        raise TypeError(
            f"Give a rule's updates, or a function compiled from them, not {updates!r}."
        )
    variables = updates if isinstance(updates, Mapping) else updates.get_shared()
    found = [entry for x in variables for entry in getattr(x.tag, "optrules_entries", ())]
    return sorted(found, key=lambda entry: entry.order)


def averages(slots: Sequence[Any]) -> list[tuple[Any, Any]]:
    """For each parameter that has them, the slots `average` and `weight` of its outermost scope.

    The average is not yet set while the weight is 0. `slots` are in order of first use.
    """
    named = {(x.name, x.param): x for x in slots}
    found = {
        x.param: (x, weight)
        for x in slots
        if x.name.endswith(".average") and x.param is not None
        if (weight := named.get((x.name.removesuffix("average") + "weight", x.param))) is not None
    }
    if not found:
        raise ValueError("These updates keep no average. Wrap the rule in ema or lookahead.")
    return list(found.values())
