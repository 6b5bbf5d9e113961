"""What the keys of torch's parameter groups mean to one innermost rule."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch

from optrules.calling.rules import Rule
from optrules.config.dialects import TORCH, Only, Option
from optrules.defining.kinds import Flag, Kind, NonNegative
from optrules.records.record import rate_by_step
from optrules.released.torch_groups import FORMAT
from optrules.stacks.stack import Layer, Stack
from optrules.wrappers.regularization import penalty, weight_decay
from optrules.wrappers.scaling import scale_gradient

NUMBER: Kind = get_args(NonNegative)[1]
_MEANINGS = [pair for table in TORCH.values() for pair in table.keys.items()]
_NEUTRAL = {key: x.value for key, x in _MEANINGS if isinstance(x, Only)}
_NEUTRAL |= {"differentiable": False, "capturable": False, "decoupled_weight_decay": True}
HINTS = {"foreach", "fused"}  # They only choose among torch's own implementations.
TORCH_KEYS = {
    key
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind is not torch.optim.Optimizer
    for key in inspect.signature(kind).parameters
} - {"params", *HINTS}
_BETA1 = Option("beta1", None)


class Branch:
    """A stack's innermost rule, or one of a partition's.

    `kinds` has its options, and those that torch gives every optimizer. `own` has their values.
    """

    def __init__(self, base: Layer, around: Sequence[Layer], is_alone: bool) -> None:
        self.rule, self.scope, self._is_alone = base.rule, base.scope, is_alone
        self.kinds: dict[str, Kind] = {"maximize": Flag(), **self.rule.definition.kinds}
        self.own = {"maximize": sum(map(_negates, around)) % 2 == 1, **self.rule.options}
        self.has_decay = "weight_decay" in self.kinds
        self.is_in_decay = any(x.definition is weight_decay.definition for x in around)
        decays = [x for x in around if decay_option(x)]
        # The wrapper whose rate a group's `weight_decay` replaces.
        self.decay = decays[-1] if decays and not self.has_decay else None
        if not self.has_decay:
            self.kinds |= {"weight_decay": NUMBER, "decoupled_weight_decay": Flag()}
            self.own |= {"weight_decay": 0.0, "decoupled_weight_decay": False}
        if self.decay and (option := decay_option(self.decay)):
            self.own["weight_decay"] = self.decay.rule.options[option]
            self.own["decoupled_weight_decay"] = option == "rate"
        self.has_one_rate = type(self.own.get("learning_rate")) in (int, float)
        self.rate = self.own["learning_rate"] if self.has_one_rate else _peak(self.rule)

    @property
    def defaults(self) -> dict[str, object]:
        """The plain options that torch has names for."""
        plain = {name for name, x in self.own.items() if type(x) in (int, float, bool)}
        found: dict[str, object] = {"lr": self.rate}
        for key in sorted(TORCH_KEYS - {"lr"}):
            meaning = self._meaning(key)
            if meaning is None or meaning is _BETA1 or meaning.meanings:
                continue
            if isinstance(meaning.name, tuple):
                if plain.issuperset(meaning.name):
                    found[key] = tuple(self.own[name] for name in meaning.name)
            elif meaning.name in plain:
                found[key] = self.own[meaning.name]
        if self.own.get("epsilon_in_root") and "eps" in found:  # It is not torch's `eps`.
            found["epsilon"] = found.pop("eps")
        # The other keys that torch's own class needs, to go on from our state dict.
        for table in (x for x in TORCH.values() if x.rule == self.rule.definition.name):
            for key, x in table.keys.items():
                if isinstance(x, Only) and key in TORCH_KEYS and x.value is not None:
                    found[key] = x.value
                elif isinstance(x, Option) and x.meanings and x.name in plain:
                    found[key] = next(
                        k for k, ours in x.meanings.items() if ours == self.own[x.name]
                    )
        if "momentum" in found:  # Or else a scheduler would cycle only the betas.
            found.pop("betas", None)
        return found

    def takes(self, key: str, value: object) -> bool:
        return self._meaning(key) is not None or (key in _NEUTRAL and value == _NEUTRAL[key])

    def refuse_ambiguous(self, given: Mapping[str, object]) -> None:
        if "lr" in given and not self.has_one_rate:
            raise ValueError(
                f"{self.rule!r} has no single constant rate for lr to replace. Set the rate in the "
                "rule, and use scale_rate for some parameters."
            )
        if "weight_decay" in given and self.has_decay and self.is_in_decay:
            raise ValueError(
                f"weight_decay could mean that of {self.rule!r} or that of the wrapper around it. "
                "Keep one: leave out the wrapper, or wrap a rule that has no decay, such as adam."
            )

    def require_alike(self, groups: Sequence[Mapping[str, object]]) -> None:
        """For a joint rule, which gets one value of most options."""
        each = [self.own | self.options(group, "a parameter group") for group in groups]
        for name in self.rule.options.keys() - set(self.rule.definition.by_parameter):
            if any(x[name] != each[0][name] for x in each):
                raise ValueError(f"{self.rule!r} needs the same {name} in all parameter groups.")

    def names_for(self, key: str) -> set[str]:
        """The options that a key sets."""
        meaning = self._meaning(key)
        return set(np.ravel(meaning.name).tolist()) if meaning else set()

    def options(self, group: Mapping[str, object], where: str) -> dict[str, Any]:
        """What a group's keys set, by our names. Those that this rule lacks are left out."""
        options: dict[str, Any] = {}
        if "eps" in group and self.own.get("epsilon_in_root") and group.get(FORMAT) != 1:
            group = {"epsilon_in_root": False, **group}
        for key, value in group.items():
            if (meaning := self._meaning(key)) is None or key == "lr":
                continue
            names, values = meaning.name, meaning.value(f"{key} in {where}", value)
            if isinstance(names, str):
                names, values = (names,), (values,)  # type: ignore[assignment]
            elif not isinstance(values, tuple) or len(values) != 2:
                raise ValueError(f"{key} in {where} must be a pair, not {value!r}.")
            for name, x in zip(names, values, strict=True):
                # Of two keys for one option, the changed one counts.
                if name not in options or x != self.own.get(name):
                    options[name] = self.kinds[name].clean(x, f"{key} in {where}")
        return options

    def _meaning(self, key: str) -> Option | None:
        if key in self.kinds or key == "lr":
            return Option(key, None)
        meanings = [x for each, x in _MEANINGS if each == key and isinstance(x, Option)]
        if key == "momentum" and not self._is_alone:  # A scheduler sets it in every group.
            meanings.append(_BETA1)
        return next((x for x in meanings if self.kinds.keys() >= set(np.ravel(x.name))), None)


def branches_of(stack: Stack) -> Iterator[tuple[Branch, Layer]]:
    """Each innermost rule's branch, with its layer."""

    def within(each: Stack, outside: list[Layer]) -> Iterator[tuple[Branch, Layer]]:
        *wrappers, base = each.layers
        if not base.groups:
            yield Branch(base, outside + wrappers, each is stack), base
        for group in base.groups:
            yield from within(group, outside + wrappers)

    return within(stack, [])


def decay_option(layer: Layer) -> str | None:
    """The option that torch's `weight_decay` stands for, if the layer is a wrapper that has one."""
    definition = layer.definition
    if definition is penalty.definition and layer.options["l1"] == 0:
        return "l2"
    return "rate" if definition is weight_decay.definition else None


def _negates(layer: Layer) -> bool:
    """As the wrapper does that `maximize` becomes in an imported block."""
    options = {"factor": -1, "only": None, "exclude": None}
    is_scaling = layer.definition is scale_gradient.definition
    return is_scaling and layer.options.items() <= options.items()


def _peak(rule: Rule[...]) -> float:
    """The highest value of a rate that is not constant, or 1 if that is not known."""
    rate_at: Callable[[int], float | None] = rate_by_step(rule)
    steps = np.geomspace(1, 1e7, 100) - 1
    while True:
        steps = np.unique(steps.round().astype("int64"))
        rates = np.nan_to_num([rate_at(int(k)) or 0.0 for k in steps], posinf=0)
        top = int(rates.argmax())
        low, high = steps[max(top - 1, 0)], steps[min(top + 1, len(steps) - 1)]
        if high - low <= 2:
            return float(rates[top]) or 1.0
        steps = np.linspace(low, high, 9)
