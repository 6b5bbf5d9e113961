"""Records in earlier releases' pickles, and entries that their files lack."""

import re
from collections.abc import Iterable
from typing import Self

from optrules.records.entries import InVariable
from optrules.records.record import LayerRecord, Record
from optrules.state.roles import Average, Metric

# Release 1819164 knew these slots by name.
_METRICS = {
    ("clip", "grad_norm"): Metric(),
    ("nan_guard", "skipped"): Metric(),
    ("nan_guard", "in_a_row"): Metric(name="skipped_in_a_row"),
    ("nan_guard", "bad_gradients"): Metric(saved=False),
    ("prodigy", "d"): Metric(),
    ("eve", "d"): Metric(),
}
_AVERAGING = ("ema", "lookahead", "schedule_free_adamw")


class OldRecord(Record):
    def __setstate__(self, fields: dict[str, object]) -> None:
        has_roles = fields.pop("has_roles", False)
        vars(self).update(fields)
        if not has_roles:
            _add_roles(self)


class OldLayerRecord(LayerRecord):
    """It was a named tuple."""

    def __new__(cls, group: str, scope: str, name: str, labels: list[str]) -> Self:
        record = super().__new__(cls)
        LayerRecord.__init__(record, group, scope, name, labels)
        return record


class InBfloat16(InVariable):
    """It showed another entry's bits as float32."""

    def __setstate__(self, fields: dict[str, object]) -> None:
        vars(self).update(vars(fields["bits"]), codec="bfloat16", decoded_shape=fields["shape"])


def _add_roles(record: Record) -> None:
    """Give the slots of a pickled function the roles that they would now declare."""
    names = {place.scope: place.name for place in record.places}
    for entry in record.entries:
        scope, _, slot = (entry.slot or "").rpartition(".")
        name = names.get(scope, "")
        averages = name in _AVERAGING and slot == "average"
        entry.role = Average("weight") if averages else _METRICS.get((name, slot))
        entry.scales_rate = (name, slot) == ("plateau", "scale")


def once_left_out(names: Iterable[str]) -> set[str]:
    """The entries that a checkpoint with no checksums lacks, even if the rule was a user's."""
    return {name for name in names if name.endswith(".bad_gradients")}


def is_newer(name: str) -> bool:
    """Whether release 1819164 lacked this entry. Its rule goes on from any value of it."""
    return bool(re.search(r"\blbfgs(_\d+)?\.(end_loss|same_batch)$", name))
