"""Wrappers that average gradients, or parameters, over the ranks."""

from typing import Annotated, Any

import numpy as np
import pytensor.tensor as pt

from optrules.core.counting import count_to
from optrules.core.definition import Configured
from optrules.core.inner import Inner, both
from optrules.core.kinds import NonNegative, PositiveCount
from optrules.core.record import Record
from optrules.core.rules import traits, wrapper
from optrules.core.stack import chain, walk
from optrules.core.state import State
from optrules.distributed.ranks import Communicator, broadcast, communicator, require_alike
from optrules.graph import Tensor
from optrules.graph.all_reduce import AllReduce
from optrules.graph.precision import settle

_Comm = Annotated[Any, Communicator()]


def _start(layer: Any, rule: Any, record: Record) -> None:
    comm, name = communicator(layer._options["comm"]), layer._definition.name
    if comm.size == 1:
        return
    require_alike(comm, rule, record)
    if fault := _fault(layer, rule):
        raise ValueError(f"{name} cannot keep the ranks together: {fault}.")
    for entry in record.entries:
        if entry.slot is None or name == "data_parallel":
            broadcast(comm, entry)
    record.rank = comm.rank


def _fault(layer: Any, rule: Any) -> str | None:
    """What in the stack would act on one rank's own data where all must act alike."""
    layers = [x for x in walk(rule) if isinstance(x, Configured)]
    if sum(x._definition.when_built is _start for x in layers) > 1 or layer not in chain(rule):
        return "use one of data_parallel and local_sgd, once, and outside any partition"
    identical = layer._definition.name == "data_parallel"
    for i, other in enumerate(layers):
        definition, outside = other._definition, i < layers.index(layer)
        skips = definition.name == "nan_guard" and other._options["on_bad"] == "skip"
        if outside and (skips or (identical and definition.needs_loss)):
            return f"{definition.name} would decide on each rank alone. Put it inside"
        if (outside or identical) and (definition.searches or definition.tables(other._options)):
            return f"{definition.name} would use only this rank's batch. Put it inside local_sgd"
        if identical and not outside and definition.name in ("mean_normalize", "sam"):
            return f"{definition.name} would use only this rank's batch. Put it outside"
        if definition.name == "svrg":
            return "svrg would take a snapshot of only this rank's data"
    return None


@traits(when_built=_start)
@wrapper
def data_parallel(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    comm: _Comm = None,
    weight: NonNegative = None,
) -> list[Tensor]:
    """Give the rule the mean gradient and loss of all ranks, which then take the same step.

    Calling the rule copies rank 0's parameters to the others, so every rank must call it. Each
    rank counts by its `weight`, such as the rows in its batch, or else equally.
    """
    comm = communicator(comm)
    if comm.size == 1:
        return inner(grads, when=None if weight is None else pt.gt(weight, 0))
    # Scalars travel with the gradients, which spares them an all-reduce of their own.
    dtype = np.result_type(*(g.dtype for g in grads)).name
    values = grads if inner._loss is None else [*grads, inner._loss.astype(dtype)]
    if weight is None:
        means, when = _sums(inner, comm, [_scaled(x, 1 / comm.size) for x in values]), None
    else:
        shares = [_scaled(x, weight) for x in values]
        *sums, total = _sums(inner, comm, [*shares, pt.cast(weight, dtype)])
        means, when = [x * (1 / total.astype("float64")) for x in sums], total > 0
    loss = None if inner._loss is None else means[-1].astype("float64")
    return inner(means[: len(grads)], when=when, loss=loss)


@traits(when_built=_start)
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
    comm, steps = communicator(comm), inner(grads)
    _, last = count_to(every, state)
    if comm.size == 1:
        return steps
    shares = [_scaled(p + step, 1 / comm.size) for p, step in zip(params, steps, strict=True)]
    means = _sums(inner, comm, shares, both(inner._active, last))
    return [pt.switch(last, x - p, step) for p, step, x in zip(params, steps, means, strict=True)]


def _scaled(x: Tensor, factor: Any) -> Tensor:
    """In x's dtype. A factor of 0 also clears NaN, which is the mean of an empty batch."""
    x = settle(x)
    factor = pt.cast(factor, x.dtype)
    return pt.switch(factor > 0, factor * x, 0)


def _sums(inner: Inner, comm: Any, tensors: list[Tensor], when: Tensor = np.True_) -> list[Tensor]:
    def add_up(*vectors: Tensor) -> list[Tensor]:
        return AllReduce(comm, len(vectors)).make_node(pt.as_tensor(when), *vectors).outputs

    return inner._exchange(tensors, add_up)
