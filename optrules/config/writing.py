"""Turns rules into JSON-ready configs."""

import math
from typing import Any

from optrules.calling.rules import Rule
from optrules.defining.definition import Configured
from optrules.defining.presets import as_rule
from optrules.defining.spelling import canonical


def to_config(rule: Rule[...]) -> dict[str, Any]:
    """A JSON-ready mapping with every option, such that `from_config(to_config(rule)) == rule`."""
    if not isinstance(rule := as_rule(rule), Rule):
        raise TypeError(f"to_config needs an optrules rule, such as clip(adam), not {rule!r}.")
    return _mapping(rule)


def _mapping(part: Configured) -> dict[str, object]:
    definition = part.definition
    if definition.registry[canonical(definition.name)] is not definition:
        raise ValueError(
            f"The name {definition.name!r} now means a later definition, "
            "so a config cannot refer to this one. Rename one of them."
        )
    options = definition.complete(part.options)
    config: dict[str, object] = {"name": definition.name}
    config |= {x: _data(options[x], f"{definition.name}'s {x}") for x in definition.kinds}
    if part.inner is not None:
        config["rule"] = _data(part.inner, f"The rule inside {definition.name}")
    return config


def _data(value: object, where: str) -> object:
    if isinstance(value, Configured):
        return _mapping(value)
    if isinstance(value, tuple):
        return [_data(item, where) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return str(value)  # JSON has no infinity.
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"{where} is {value!r}, which a config cannot hold. Use a number, a glob, "
        "a schedule from optrules.schedules, or a rule made with optrules."
    )
