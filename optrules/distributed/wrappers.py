"""Wrappers that average gradients, or parameters, over the ranks."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Inner,
    Kind,
    Numeric,
    PositiveCount,
    State,
    Tensor,
    count_to,
    settle,
    wrapper,
)

if TYPE_CHECKING:
    from mpi4py.MPI import Comm


class _Communicator(Kind):
    per_rank = True

    def clean(self, value: object, where: str) -> object:
        if not hasattr(value, "Allreduce"):
            raise TypeError(f"{where} must be an mpi4py communicator, not {value!r}.")
        return value


class _RankWeight(Numeric):
    per_rank = True


_Comm = Annotated[Any, _Communicator()]
_Weight = Annotated[Any, _RankWeight("a finite number of 0 or more", lambda x: 0 <= x < math.inf)]


@wrapper
def data_parallel(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    comm: _Comm = None,
    weight: _Weight = None,
) -> list[Tensor]:
    """Give the rule the mean gradient and loss of all ranks, which then take the same step.

    Calling the rule copies rank 0's parameters to the others, so every rank must call it. Each
    rank counts by its `weight`, such as the rows in its batch, or else equally.
    """
    comm = _world() if comm is None else comm
    if comm.size == 1:
        return inner(grads, when=None if weight is None else pt.gt(weight, 0))
    # Scalars travel with the gradients, which spares them an all-reduce of their own.
    dtype = np.result_type(*(g.dtype for g in grads)).name
    values = grads if inner.loss is None else [*grads, inner.loss.astype(dtype)]
    if weight is None:
        shares = [_scaled(x, 1 / comm.size) for x in values]
        means, when = inner.sum_over_ranks(shares, comm), None
    else:
        shares = [_scaled(x, weight) for x in values]
        *sums, total = inner.sum_over_ranks([*shares, pt.cast(weight, dtype)], comm)
        means, when = [x * (1 / total.astype("float64")) for x in sums], total > 0
    loss = None if inner.loss is None else means[-1].astype("float64")
    return inner(means[: len(grads)], when=when, loss=loss)


@wrapper
def local_sgd(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    every: PositiveCount,
    comm: _Comm = None,
) -> list[Tensor]:
    """Let each rank step alone, and average their parameters after every `every` calls.

    Calling the rule copies rank 0's parameters to the others, so every rank must call it. Each
    keeps its own optimizer state. A skipped step counts, so that the ranks stay in time.
    """
    comm, steps = _world() if comm is None else comm, inner(grads)
    _, last = count_to(every, state)
    if comm.size == 1:
        return steps
    shares = [_scaled(p + step, 1 / comm.size) for p, step in zip(params, steps, strict=True)]
    means = inner.sum_over_ranks(shares, comm, when=last, identical=False)
    return [pt.switch(last, x - p, step) for p, step, x in zip(params, steps, means, strict=True)]


def _scaled(x: Tensor, factor: Tensor | float) -> Tensor:
    """In x's dtype. A factor of 0 also clears NaN, which is the mean of an empty batch."""
    x = settle(x)
    factor = pt.cast(factor, x.dtype)
    return pt.switch(factor > 0, factor * x, np.zeros((), x.dtype))


def _world() -> "Comm":
    try:
        from mpi4py import MPI
    except ImportError as error:  # Going on alone would quietly train a model on each rank.
        raise ImportError("This needs MPI. Run: pip install mpi4py") from error
    return MPI.COMM_WORLD
