"""The roles of slots in pickles and files from before slots declared any."""

import re
from collections.abc import Iterable

from optrules.core.record import Record
from optrules.core.roles import Average, Metric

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


def add_roles(record: Record) -> None:
    """Give the slots of a pickled function the roles that they would now declare."""
    names = {place.scope: place.name for place in record.places}
    for entry in record.entries:
        scope, _, slot = (entry.slot or "").rpartition(".")
        name = names.get(scope, "")
        averages = name in _AVERAGING and slot == "average"
        entry.role = Average("weight") if averages else _METRICS.get((name, slot))
        entry.scales_rate = (name, slot) == ("plateau", "scale")
    record.has_roles = True


def once_left_out(names: Iterable[str]) -> set[str]:
    """The entries that a checkpoint with no checksums lacks, even if the rule was a user's."""
    return {name for name in names if name.endswith(".bad_gradients")}


def is_newer(name: str) -> bool:
    """Whether release 1819164 lacked this entry. Its rule goes on from any value of it."""
    return bool(re.search(r"\blbfgs(_\d+)?\.(end_loss|same_batch)$", name))
