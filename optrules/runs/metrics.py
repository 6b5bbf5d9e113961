"""What a step has already worked out, for logging."""

from typing import Any

from optrules.records.record import LayerRecord, Record
from optrules.runs.finding import records
from optrules.state.roles import Metric


def metrics(updates: object) -> dict[str, Any]:
    """`step`, the number of steps taken, and `learning_rate`, the rate for the next.

    Each slot that a rule or wrapper declares as a `Metric` adds a key. Where two have one key, the
    outermost is shown.
    """
    found = [record for record in records(updates) if record.places]
    if len(found) != 1:
        raise ValueError(f"metrics needs the updates of one rule, but these hold {len(found)}.")
    (record,) = found
    slots = {x.slot: x for x in record.entries if x.label is None}
    result: dict[str, Any] = {}
    bases = {place.group: place for place in record.places}
    for group, base in bases.items():
        result[f"{group}step"] = slots[f"{base.scope}.t"].read().item()
    for group in record.rates:
        rate = record.rate_at(group, result[f"{group}step"])
        around = [place for place in record.places if group.startswith(place.group)]
        for entry in (x for place in around for x in record.within(place.scope)):
            if entry.scales_rate and rate is not None:
                rate *= entry.read().item()
        result["learning_rate"] = result[f"{group}learning_rate"] = rate
    for place in record.places:
        for key, value in _reported(record, place).items():
            result.setdefault(place.group + key, value)
    if record.figures and record.figures[0] == result["step"]:
        result |= record.figures[1]
    return result


def _reported(record: Record, place: LayerRecord) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for entry in record.within(place.scope):
        if not isinstance(entry.role, Metric):
            continue
        key, value = entry.role.name or str(entry.slot).rpartition(".")[2], entry.read().tolist()
        if entry.label is not None:
            shown.setdefault(key, {})[entry.label] = value
        elif entry.shape == (len(place.labels),):
            shown[key] = dict(zip(place.labels, value, strict=True))
        else:
            shown[key] = value
    for key, values in shown.items():
        if isinstance(values, dict) and all(isinstance(x, bool) for x in values.values()):
            shown[key] = [label for label, flagged in values.items() if flagged]
    return shown
