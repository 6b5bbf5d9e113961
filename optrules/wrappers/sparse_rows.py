"""Steps for the rows of a table that a batch looks up."""

from typing import Annotated, Any

import pytensor.tensor as pt

from optrules.toolkit import Inner, State, Tables, Tensor, require_whole, wrapper


@wrapper
def sparse_rows(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    tables: Annotated[Any, Tables()],
) -> list[Tensor]:
    """Move only the rows of each table that a batch uses, and their state.

    `tables` maps a shared variable to its indices, or to a list of them. Repeated indices sum their
    gradients, and each row has its own step count. Any other row that has a gradient, as with tied
    weights, is stepped too. Other parameters are stepped as usual.
    """
    rows = {}
    for variable, indices in tables:
        if (table := inner.parameter(variable)) is not None:
            require_whole(table)
            used = [*indices, *inner.other_rows(table, indices)]
            rows[table] = pt.concatenate([x.ravel().astype("int64") for x in used])
    return inner(grads, rows=rows)
