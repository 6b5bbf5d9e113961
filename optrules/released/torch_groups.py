"""The parameter groups in a torch optimizer's state dict of format 1."""

from collections.abc import Mapping, Sequence
from typing import Any

from optrules.calling.rules import Rule
from optrules.stacks.parameters import Parameter

FORMAT = "optrules_format"  # A key in each group. Format 1 lacked it, and gets it at a load.
# Format 1's `lr` multiplied the rates of a schedule or a partition, and so does its scheduler's.
LR_IS_FACTOR = "lr_is_factor"


def upgraded(rule: Rule[...], saved: Sequence[Mapping[str, object]]) -> list[dict[str, object]]:
    is_factor = type(rule.layers[-1].options.get("learning_rate")) not in (int, float)
    return [{**group, FORMAT: 1, **({LR_IS_FACTOR: True} if is_factor else {})} for group in saved]


def unsplit(params: list[Parameter], saved: Sequence[Mapping[str, Any]]) -> list[dict[str, object]]:
    """Groups of the saved sizes. Format 1 did not split one among the branches of a partition."""
    groups: list[dict[str, object]] = []
    sizes = [len(group["params"]) for group in saved]
    for size in [*sizes[:-1], len(params)]:
        taken, params = params[:size], params[size:]
        groups.append({"params": [p.array for p in taken]})
        if any(p.name for p in taken):
            groups[-1]["param_names"] = [p.name for p in taken]
    return groups
