"""Lets rules step some rows of a table as if they were a small tensor."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor.basic import get_underlying_scalar_constant_value
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from optrules.graph import Tensor
from optrules.graph.precision import as_given, loosened, operands, settle

# The indices of a lookup, and the gradient of what it returned.
Lookup = tuple[Tensor, Tensor]


class Rows:
    """One row for each index, in sorted order, so that JAX too knows how many there are.

    The first of equal indices stands for their row. The rest are padding.
    """

    def __init__(self, indices: Tensor, length: int) -> None:
        self._length = length
        # The unknown length is what marks a tensor as rows, even if the batch has a fixed size.
        self._indices = as_given(loosened(pt.sort(self._from_start(indices)), pt.lvector))
        self._first = as_given(pt.searchsorted(self._indices, self._indices))
        self._real = as_given(pt.eq(self._first, pt.arange(self._indices.shape[0])))

    def of(self, table: Tensor) -> Tensor:
        return as_given(pt.specify_shape(table[self._indices], (None, *table.type.shape[1:])))

    def padded(self, rows: Tensor) -> Tensor:
        """With zeros for padding, which then adds nothing to a norm."""
        return as_given(_where(self._real, rows))

    def into(self, table: Tensor, rows: Tensor) -> Tensor:
        rows = settle(rows).astype(table.dtype)
        return as_given(pt.set_subtensor(table[self._indices], rows[self._first]))

    def gradient(self, lookups: list[Lookup], like: Tensor) -> Tensor:
        """These rows of the gradient that the lookups add up to."""
        total = pt.zeros_like(like)
        for indices, grad in lookups:
            shape = like.type.shape[1:]
            grad = pt.broadcast_to(grad, (*indices.shape, *shape)).reshape((indices.size, *shape))
            indices = self._from_start(indices)
            # A lookup of any other row is left out.
            places = pt.minimum(pt.searchsorted(self._indices, indices), total.shape[0] - 1)
            wanted = pt.eq(self._indices[places], indices)
            total = pt.inc_subtensor(total[places], _where(wanted, grad.astype(like.dtype)))
        return as_given(total)

    def _from_start(self, indices: Tensor) -> Tensor:
        flat = indices.ravel().astype("int64")
        return pt.switch((flat < 0) & (flat >= -self._length), flat + self._length, flat)


def other_rows(grad: Tensor, length: int, indices: Sequence[Tensor]) -> list[Tensor]:
    """Indices that cover each row which has a gradient and is not among `indices`."""
    if (lookups := lookups_behind(grad)) is not None:
        return [x for x, _ in lookups if x not in indices]
    used = pt.neq(grad, 0).any(axis=tuple(range(1, grad.ndim)))
    # An unused row gives a repeated index, so that their number does not depend on the values.
    spare = pt.concatenate([*(x.ravel().astype("int64") for x in indices), used.argmax()[None]])[0]
    return [as_given(pt.switch(used, pt.arange(length), spare))]


def lookups_behind(grad: Tensor) -> list[Lookup] | None:
    """The lookups, if the gradient is nothing but a sum of `table[indices]`'s gradients."""
    found, pending = [], [grad]
    while pending:
        term = pending.pop()
        op = term.owner and term.owner.op
        if isinstance(op, SpecifyShape) or operands(term, ps.Cast):
            pending.append(term.owner.inputs[0])
        elif terms := operands(term, ps.Add):
            pending += terms
        elif isinstance(op, AdvancedIncSubtensor) and _adds_rows(term):
            start, rows, indices = term.owner.inputs
            found.append((indices, rows))
            pending.append(start)
        elif not np.array_equal(
            get_underlying_scalar_constant_value(term, raise_not_constant=False), 0
        ):
            return None
    return found


def _adds_rows(term: Tensor) -> bool:
    op, inputs = term.owner.op, term.owner.inputs
    first, *rest = getattr(op, "idx_list", None) or (0,)
    return (
        len(inputs) == 3
        and "int" in getattr(inputs[2], "dtype", "")
        and (first, rest) == (0, [slice(None)] * len(rest))
        and not (op.set_instead_of_inc or op.ignore_duplicates)
    )


def _where(keep: Tensor, rows: Tensor) -> Tensor:
    return pt.switch(pt.shape_padright(keep, rows.ndim - 1), rows, np.zeros((), rows.dtype))
