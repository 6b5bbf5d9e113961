"""What the keys of torch's parameter groups mean to a rule."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import pytensor

from optrules.config.libraries import TORCH, Only, Option
from optrules.core.arguments import Adjustment
from optrules.core.kinds import NonNegative
from optrules.core.rules import Rule
from optrules.core.spelling import suggestion
from optrules.core.stack import walk

_RATE = get_args(NonNegative)[1]
_TABLES = [table.keys for table in TORCH.values()]
# torch's names for our options. A pair is two of ours.
_OURS = {key: x.name for keys in _TABLES for key, x in keys.items() if isinstance(x, Option)}
# Keys that would change the step in torch. Any other is the user's or a scheduler's own note.
_MATTER = {key for keys in _TABLES for key, x in keys.items() if x is not None} - {"params", "lr"}
_NEUTRAL = [(key, x.value) for keys in _TABLES for key, x in keys.items() if isinstance(x, Only)]


class Groups:
    """Keeps shared variables for the kernels in step with the groups' values.

    `lr` becomes a factor on the rule's own rate, so that all its rates move together. Any other
    option stays the rule's own constant until some group gives it another value.
    """

    def __init__(self, rule: Rule[Any]) -> None:
        bases = [x for x in walk(rule) if x._definition.role == "rule"]
        self._rule = rule
        options = [x._options for x in bases]
        rate = options[0].get("learning_rate") if len(bases) == 1 else None
        self.has_rate = type(rate) in (int, float)
        self._unit = rate if self.has_rate else 1.0
        self._own = {
            name: value
            for name, value in options[0].items()
            if name != "learning_rate" and type(value) in (int, float, bool)
            if all(x.get(name) == value for x in options)
        }
        self._kinds = {name: kind for x in bases for name, kind in x._definition.kinds.items()}
        self.adjustments: list[Adjustment] = []
        self._seen: list[Any] = []

    @property
    def defaults(self) -> dict[str, Any]:
        """The rule's options that torch has names for."""
        found = {"lr": self._unit}
        for key, name in _OURS.items():
            if isinstance(name, tuple) and self._own.keys() >= set(name):
                found[key] = tuple(self._own[x] for x in name)
            elif name in self._own and (key == name or key not in self._kinds):
                found[key] = self._own[name]
        return found

    def follow(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Take up the groups' values. An adjustment is replaced only if it needs other kernels."""
        values = [{key: _plain(x) for key, x in g.items() if self._is_read(key)} for g in groups]
        if values == self._seen:
            return
        wanted = [self._options(number, dict(x)) for number, x in enumerate(values)]
        old = self.adjustments + [None] * (len(wanted) - len(self.adjustments))
        new = [self._adjusted(x, *each) for x, each in zip(old, wanted, strict=False)]
        self.adjustments, self._seen = new, values

    def refuse_unknown(self, defaults: Mapping[str, Any]) -> None:
        known = {key for keys in _TABLES for key in keys} | self._kinds.keys()
        for key in defaults.keys() - known:
            raise TypeError(f"{self._rule!r} has no option {key!r}. {suggestion(key, known)}")

    def _is_read(self, key: str) -> bool:
        return key == "lr" or key in _MATTER or key in self._kinds

    def _options(self, number: int, group: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        """The factor on the rate, and the other options by our names."""
        where, options = f"parameter group {number}", dict[str, Any]()
        rate = _RATE.clean(group.pop("lr"), f"lr in {where}")
        for key, value in group.items():
            name = key if key in self._kinds else _OURS.get(key, key)
            given = (
                dict(zip(name, value, strict=True)) if isinstance(name, tuple) else {name: value}
            )
            if (key, value) in _NEUTRAL:
                continue
            if key == "learning_rate":
                raise ValueError(f"Call the rate lr in {where}, which is what schedulers set.")
            if not given.keys() <= self._kinds.keys():
                raise ValueError(
                    f"{self._rule!r} has no option for {key!r}, which is in {where}. Choose a rule "
                    "that has it, or use a wrapper with only= for those parameters."
                )
            for name, x in given.items():  # Of two keys for one option, the changed one counts.
                if name not in options or x != self._own.get(name):
                    options[name] = self._kinds[name].clean(x, f"{key} in {where}")
        if not self._unit:
            return rate, options | {"learning_rate": 1.0}
        return rate / self._unit, options

    def _adjusted(
        self, old: Adjustment | None, factor: float, options: dict[str, Any]
    ) -> Adjustment:
        """`old` with its variables set, or else a new one if it cannot hold these options."""
        held = dict(old.options) if old else {}
        for name, value in options.items():
            if hasattr(held.get(name), "set_value") and type(value) in (int, float):
                held[name].set_value(float(value))
            elif value != held.get(name, self._own.get(name, self)):
                is_number = self._kinds[name].numeric and type(value) in (int, float)
                held[name] = pytensor.shared(float(value), name) if is_number else value
        if old is None or held != old.options:
            return Adjustment(pytensor.shared(float(factor), "lr"), held)
        old.rate_factor.set_value(float(factor))
        return old


def _plain(value: Any) -> Any:
    """torch allows a tensor for a number, and its schedulers then write to it in place."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value
