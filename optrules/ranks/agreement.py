"""Keeps MPI ranks together: before the first step, and at each sum over them."""

import re
import secrets
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from types import TracebackType
from typing import TYPE_CHECKING

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable

from optrules.defining.definition import Configured
from optrules.graph.all_reduce import slices
from optrules.pickling import Stored
from optrules.records.entries import Entry
from optrules.records.record import Record
from optrules.stacks.stack import members, walk

if TYPE_CHECKING:
    from mpi4py.MPI import Comm


class Ranks(Stored):
    """The ranks of one call of a rule. If `identical`, they all take the same steps."""

    record: Record
    # The slots that hold a rank's own values, and those that count the calls until they are shared.
    own_slots: Collection[str] = ()
    cycle_slots: Collection[str] = ()
    trained: Sequence[SharedVariable] = ()
    _sums = 0

    def __init__(self, comm: "Comm", identical: bool) -> None:
        self.comm, self.identical = comm, identical
        self._call, self._has_met = 0, False
        end_job_on_error()

    def start(self, record: Record) -> None:
        """Give every rank the values of rank 0."""
        self.record, record.ranks, record.rank = record, self, self.comm.rank
        self._call = self.comm.bcast(secrets.randbits(52))
        for entry in record.entries:
            if entry.slot is None or self.identical:
                _broadcast(self.comm, entry)

    def __call__(self) -> None:
        """Raise on every rank unless all have come to the same sum, from the same start."""
        restored, checksum = self.record.restored, 0
        if self.identical and (restored or not self._has_met):
            for entry in (x for x in self.record.entries if x.slot is None):
                checksum = zlib.crc32(entry.read(), checksum)
        own = np.array([self._call, restored, checksum, self._sample()], "float64")
        everyone = np.empty((self.comm.size, own.size))
        self.comm.Allgather(own, everyone)
        if everyone.tobytes() != own.tobytes() * self.comm.size:
            apart = ~np.isclose(everyone, everyone[0], _TOLERANCES, 0, equal_nan=True)
            if apart.any():
                column, rank = np.argwhere(apart.T)[0]
                raise RuntimeError(f"Ranks 0 and {rank} {_APART[column]}")
        self.record.restored, self._has_met = False, True
        self._sums += 1

    def common_entries(self) -> list[Entry]:
        """Those that are the same on every rank after every call."""
        return [x for x in self.record.entries if self.identical and x.slot not in self.own_slots]

    def cycle_counts(self) -> list[int]:
        return [int(x.read()) for x in self.record.entries if x.slot in self.cycle_slots]

    def position(self) -> list[int]:
        """Which run this is, and how far it has come."""
        return [self._call, self._sums, *self.cycle_counts()]

    def _sample(self) -> float:
        """The size of a few entries of each parameter in turn."""
        if not self.identical or not self.trained:
            return 0
        values = self.trained[self._sums % len(self.trained)].get_value(borrow=True)
        return abs(np.asarray(values).flat[:256]).sum(dtype="float64")


_APART = (
    "are stepping different updates. Every rank must call the same functions in the same order.",
    "did not both load or reset. Call load, load_state_dict and reset on every rank.",
    "start from different parameters. Load the same file on every rank, and set the same values.",
    "have taken different steps. Give every rank the same rate and other options at each call.",
)
_TOLERANCES = np.array([0, 0, 0, 1e-3])  # Different processors may round a step differently.


@cache
def end_job_on_error() -> None:
    """Have an uncaught exception abort all ranks, which would otherwise wait for this one."""
    earlier = sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
            from mpi4py.run import set_abort_status

            set_abort_status(error)
        earlier(kind, error, traceback)

    sys.excepthook = hook


def require_alike(comm: "Comm", rule: Configured, record: Record) -> None:
    """Raise on every rank if any differs."""
    first, *others = comm.allgather(list(_description(rule, record)))
    for rank, lines in enumerate(others, 1):
        for ours, theirs in zip_longest(first, lines, fillvalue="nothing more"):
            if ours != theirs:
                raise ValueError(
                    f"Rank 0 has {ours}, but rank {rank} has {theirs}. Every rank needs the same "
                    "rule, and the same parameters in the same order."
                )


def _description(rule: Configured, record: Record) -> Iterator[str]:
    def forms(of_parameters: bool) -> Iterator[str]:
        chosen = (x for x in record.entries if (x.slot is None) == of_parameters)
        return (f"{x.name} of {x.dtype} and shape {x.shape}" for x in chosen)

    yield from (f"the parameter {x}" for x in forms(True))
    yield f"the rule {record.outline}"
    for layer in walk(rule):
        if not isinstance(layer, Configured):
            yield _text(layer)
        elif not members(layer):
            for name, kind in sorted(layer.definition.kinds.items()):
                if not kind.per_rank:
                    yield f"{layer.definition.name}'s {name}={_text(layer.options[name])}"
    yield from (f"a first rate of {record.rate_at(group, 0)}" for group in record.rates)
    yield from (f"{place.scope} acting on {place.labels}" for place in record.places)
    yield from (f"the state {x}" for x in forms(False))


def _text(value: object) -> str:
    if isinstance(value, SharedVariable) and getattr(value, "ndim", None) == 0:
        value = float(value.get_value())
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))  # Addresses differ between processes.


def _broadcast(comm: "Comm", entry: Entry) -> None:
    value = entry.read().copy()
    for part in slices(value.reshape(-1).view("uint8")):
        comm.Bcast(part)
    entry.write(value)
    if entry.start is not None and entry.start.ndim:
        entry.start = value  # Such as a random key, which `reset` must not set apart again.
