"""Swaps a table for some of its rows on the way into a stack, and back on the way out."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt

from optrules.graph import Tensor
from optrules.graph.precision import operands
from optrules.plan.lifting import Region
from optrules.rows.indexing import Rows, lookups_behind, other_rows
from optrules.rows.mixing import RowMixing
from optrules.stacks.parameters import Parameter
from optrules.state.slots import Storage
from optrules.state.store import Store


class RowStepping:
    """For one trace, whose inputs are the keys of `regions`."""

    def __init__(self, store: Store, regions: Mapping[Tensor, Region]) -> None:
        self._store, self._regions, self._mixing = store, regions, RowMixing()

    def narrowed(
        self, p: Parameter, rows: Rows, table: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """These rows of the parameter and of its gradient."""
        tensor = rows.padded(rows.of(table))
        tensor.name = p.label
        self._mixing.note(tensor, p.label)
        # While it is still the user's own gradient, the dense one need not be built.
        (given,) = operands(grad, ps.Cast) or [grad]
        lookups = lookups_behind(self._regions[given].variable) if given in self._regions else None
        if lookups is None:
            return tensor, self.padded(p, rows, rows.of(grad))
        self._mixing.note(grad := rows.gradient(lookups, tensor), p.label, absent=0)
        return tensor, grad

    def padded(self, p: Parameter, rows: Rows, grad: Tensor) -> Tensor:
        self._mixing.note(grad := rows.padded(grad), p.label, absent=0)
        return grad

    @staticmethod
    def widened(rows: Rows, table: Tensor, moved: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The whole table's step and gradient, from its rows' new values and gradient."""
        return rows.into(table, moved) - table, rows.into(pt.zeros_like(table), grad)

    def step_numbers(self, scope: str, p: Parameter, rows: Rows) -> tuple[Tensor, np.ndarray]:
        """Each row's own `t`, and the zeros that state which goes with it starts from."""
        zeros = np.broadcast_to(np.int64(0), (p.shape[0], *[1] * (len(p.shape) - 1)))
        counts = self._store.add(f"{scope}.row_t", p, zeros, Storage(rows))
        counts.assign(counts.old + 1)
        return counts.new, np.broadcast_to(0.0, zeros.shape)

    def others(self, p: Parameter, grad: Tensor, indices: Sequence[Tensor]) -> list[Tensor]:
        if lookups_behind(grad) is None:
            grad = self._store.checked(grad, p.shape)
        return other_rows(grad, p.shape[0], indices)

    def check(self, values: Iterable[Tensor]) -> None:
        """Raise `NeedsWholeTable` if one of them would be wrong without the other rows."""
        for slot in self._store.slots.values():
            if slot.param and None in slot.old.type.shape:
                self._mixing.note(slot.old, slot.param.label)
        self._mixing.check(values)
