"""Steps for the rows of a table that a batch looks up."""

from typing import Annotated, Any

import pytensor.tensor as pt

from optrules.core.inner import Inner
from optrules.core.kinds import Tables
from optrules.core.rules import wrapper
from optrules.core.state import State
from optrules.graph import Tensor


@wrapper
def sparse_rows(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    tables: Annotated[Any, Tables()],
) -> list[Tensor]:
    """Move only the indexed rows of each table, and their state.

    `tables` maps a shared variable to its indices, or to a list of them. Repeated indices sum their
    gradients, and each row has its own step count. Other parameters are stepped as usual.
    """
    rows = {}
    for variable, indices in tables:
        if (table := inner._seen_as(variable)) is not None:
            inner._needs_whole(table)
            rows[table] = pt.concatenate([x.ravel().astype("int64") for x in indices])
    return inner(grads, rows=rows)
