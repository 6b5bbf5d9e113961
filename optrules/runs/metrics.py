"""What a step has already worked out, for logging."""

from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable

from optrules.core.record import Record
from optrules.graph import Tensor
from optrules.plan.dataflow import postorder
from optrules.runs.finding import records

# By wrapper, the slot behind each metric.
_SLOTS = {
    "clip": {"grad_norm": "grad_norm"},
    "nan_guard": {
        "skipped": "skipped",
        "skipped_in_a_row": "in_a_row",
        "bad_gradients": "bad_gradients",
    },
}


def metrics(updates: Any) -> dict[str, Any]:
    """`step`, the number of steps taken, and `learning_rate`, the rate for the next.

    `clip` adds `grad_norm`, the last step's norm before clipping. `nan_guard` adds the counts
    `skipped` and `skipped_in_a_row`, and `bad_gradients`, those at fault in the last bad step.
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
    for group, rate in record.rates.items():
        rate = rate_at(rate, record, result[f"{group}step"])
        for place in record.places:
            if place.name == "plateau" and group.startswith(place.group) and rate is not None:
                rate *= slots[f"{place.scope}.scale"].read().item()
        result["learning_rate"] = result[f"{group}learning_rate"] = rate
    for place in record.places:
        for key, slot in _SLOTS.get(place.name, {}).items():
            if place.group + key not in result and f"{place.scope}.{slot}" in slots:
                value = slots[f"{place.scope}.{slot}"].read().tolist()
                if key == "bad_gradients":
                    value = [label for label, bad in zip(place.labels, value, strict=True) if bad]
                result[place.group + key] = value
    return result


def rate_at(rate: Any, record: Record, step: int) -> float | None:
    """Evaluate the rate without compiling. It has no value if it needs one of the call's inputs."""
    if not isinstance(rate, Variable):
        return None if rate is None else float(rate)
    values: dict[Tensor, Any] = {record.k: np.array(step, "int64")}
    for x in postorder([rate], lambda x: x.owner.inputs if x.owner else []):
        if isinstance(x, SharedVariable | Constant):
            values[x] = x.data if isinstance(x, Constant) else x.get_value()
        elif x.owner:
            outputs: list[list[Any]] = [[None] for _ in x.owner.outputs]
            try:
                with np.errstate(all="ignore"):
                    x.owner.op.perform(x.owner, [values[each] for each in x.owner.inputs], outputs)
            except NotImplementedError:  # Such as `ifelse`, which only a compiled function can run.
                return None
            values[x] = outputs[x.index][0]
        elif x is not record.k:
            return None
    return float(values[rate])
