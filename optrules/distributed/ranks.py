"""What the ranks do before the first step: compare their runs, and take rank 0's values."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from pytensor.compile.sharedvalue import SharedVariable

from optrules.core.definition import Configured
from optrules.core.entries import Entry
from optrules.core.kinds import Kind
from optrules.core.record import Record
from optrules.core.stack import members, walk
from optrules.runs.metrics import rate_at


class Communicator(Kind):
    def clean(self, value: Any, where: str) -> Any:
        if not hasattr(value, "Allreduce"):
            raise TypeError(f"{where} must be an mpi4py communicator, not {value!r}.")
        return value


def communicator(given: Any) -> Any:
    if given is not None:
        return given
    try:
        from mpi4py import MPI
    except ImportError as error:  # Going on alone would quietly train a model on each rank.
        raise ImportError("optrules.distributed needs mpi4py. Install optrules[mpi].") from error
    return MPI.COMM_WORLD


def require_alike(comm: Any, rule: Any, record: Record) -> None:
    """Raise on every rank if any differs."""
    first, *others = comm.allgather(list(_description(rule, record)))
    for rank, lines in enumerate(others, 1):
        for ours, theirs in zip_longest(first, lines, fillvalue="nothing more"):
            if ours != theirs:
                raise ValueError(
                    f"Rank 0 has {ours}, but rank {rank} has {theirs}. Every rank needs the same "
                    "rule, and the same parameters in the same order."
                )


def _description(rule: Any, record: Record) -> Iterator[str]:
    def forms(of_parameters: bool) -> Iterator[str]:
        chosen = (x for x in record.entries if (x.slot is None) == of_parameters)
        return (f"{x.name} of {x.dtype} and shape {x.shape}" for x in chosen)

    yield from (f"the parameter {x}" for x in forms(True))
    yield f"the rule {record.outline}"
    for layer in walk(rule):
        if not isinstance(layer, Configured):
            yield _text(layer)
        elif not members(layer):
            for name in sorted(layer._options.keys() - {"comm", "weight", "tables"}):
                yield f"{layer._definition.name}'s {name}={_text(layer._options[name])}"
    yield from (f"a first rate of {rate_at(x, record, 0)}" for x in record.rates.values())
    yield from (f"{place.scope} acting on {place.labels}" for place in record.places)
    yield from (f"the state {x}" for x in forms(False))


def _text(value: Any) -> str:
    if isinstance(value, SharedVariable) and getattr(value, "ndim", None) == 0:
        value = float(value.get_value())
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))  # Addresses differ between processes.


def broadcast(comm: Any, entry: Entry) -> None:
    value = entry.read().copy()
    comm.Bcast(value.reshape(-1).view("uint8"))
    entry.write(value)
    if entry.start is not None and entry.start.ndim:
        entry.start = value.copy()  # Such as a random key, which `reset` must not set apart again.
