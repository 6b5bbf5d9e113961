"""Follows torch's parameter groups: which tensors they hold, and what they set."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, repeat
from operator import is_
from typing import Any

import numpy as np
import pytensor
import torch

from optrules.arrays.given_parameters import standing_for
from optrules.calling.rules import Rule
from optrules.defining.kinds import Numeric
from optrules.records.entries import Entry
from optrules.released.torch_groups import FORMAT, LR_IS_FACTOR
from optrules.runs.snapshots import GROUP
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import resolve, walk
from optrules.torch.branches import NUMBER, TORCH_KEYS, Branch, branches_of
from optrules.torch.dtensors import is_dtensor, sharded_axis

Group = dict[str, Any]
_DECAY = ("weight_decay", "decoupled_weight_decay")
_RATE = Numeric("a finite number", math.isfinite)


class GroupOptions:
    """What one group sets for one branch, with shared variables for the kernels to read.

    `lr` becomes a factor on the rule's own rate, so that all its rates move together. Any other
    option stays the rule's own constant until the group gives it another value.
    """

    def __init__(self, branch: Branch) -> None:
        self.branch = branch
        self.rate_factor = pytensor.shared(1.0, "lr")
        self.options: dict[str, Any] = {}
        self.is_old = False  # Whether it goes on with a run from before `as_torch`.

    def follow(self, values: Group, where: str) -> bool:
        """Take up a group's values. Returns whether they need other kernels."""
        branch, before, was_old = self.branch, dict(self.options), self.is_old
        self.is_old = values.get(FORMAT) == 1
        # A scheduler may end below 0, as a linear `OneCycleLR` does, and the run must still save.
        rate, wanted = (
            _RATE.clean(values["lr"], f"lr in {where}"),
            branch.options(values, where),
        )
        if not branch.rate:
            wanted["learning_rate"] = 1.0
        self.rate_factor.set_value(rate if values.get(LR_IS_FACTOR) else rate / (branch.rate or 1))
        for name in before.keys() - wanted.keys():
            del self.options[name]
        for name, value in wanted.items():
            is_number = branch.kinds[name].numeric and type(value) in (int, float)
            if is_number and hasattr(before.get(name), "set_value"):
                before[name].set_value(float(value))
            elif value == branch.own.get(name, self):
                self.options.pop(name, None)
            else:
                self.options[name] = pytensor.shared(float(value), name) if is_number else value
        return self.options != before or self.is_old != was_old


class Grouping:
    """The rule on the groups' tensors. It holds until they change.

    Tensors are numbered in `order`, and then as they come, so that splitting a group moves none.
    """

    def __init__(self, rule: Rule[...], groups: list[Group], order: Iterable[torch.Tensor]) -> None:
        self._rule, self._keys = rule, keys_of(rule)
        self._tensors, self._sizes = tensors_in(groups), [len(x["params"]) for x in groups]
        self._forms = [(x.dtype, shape_of(x)) for x in self._tensors]
        names = {
            x: name
            for group in groups
            for x, name in zip(
                group["params"], chain(group.get("param_names", ()), repeat(None)), strict=False
            )
        }
        if len(names) < len(self._tensors):
            raise ValueError("A parameter is repeated in a group. List each parameter once.")
        self.params = _parameters({x: names[x] for x in (*order, *names) if x in names})
        stack = resolve(rule, self.params)
        self.trained = stack.trained
        self._branch_of = {
            p.array: branch for branch, base in branches_of(stack) for p in base.chosen
        }
        self.branches = list(dict.fromkeys(self._branch_of.values()))
        self.group_options = [
            {x: GroupOptions(x) for x in self._by_branch(group)} for group in groups
        ]
        self._values: list[Group] = []

    def holds(self, groups: list[Group]) -> bool:
        same_sizes = self._sizes == [len(group["params"]) for group in groups]
        return same_sizes and all(map(is_, tensors_in(groups), self._tensors))

    def is_converted(self) -> bool:
        return self._forms != [(x.dtype, shape_of(x)) for x in self._tensors]

    def follow(self, groups: list[Group]) -> bool:
        """Take up the groups' values. Returns whether they need other kernels."""
        if (values := [self.read(group) for group in groups]) == self._values:
            return False
        for number, each in enumerate(values):
            self._check(each, groups[number], number)
        for branch in (x for x in self.branches if x.rule.definition.joint):
            used = zip(values, self.group_options, strict=True)
            branch.require_alike([each for each, branches in used if branch in branches])
        changes = [
            x.follow(each, f"parameter group {number}")
            for number, (each, group_options) in enumerate(
                zip(values, self.group_options, strict=True)
            )
            for x in group_options.values()
        ]
        self._values = values
        return any(changes)

    def by_parameter(self, groups: list[Group]) -> dict[Parameter, GroupOptions]:
        of_group = {
            x: each for g, each in zip(groups, self.group_options, strict=True) for x in g["params"]
        }
        return {p: of_group[p.array][self._branch_of[p.array]] for p in self.trained}

    def read(self, group: Group) -> Group:
        """The values that can change a step. Other keys are the user's or a scheduler's notes."""
        return {key: _plain(x) for key, x in group.items() if key in self._keys}

    def split(self, group: Group, defaults: Group, number: int) -> list[Group]:
        """A new group as one for each branch that it has tensors in, with its defaults."""
        given, found = defaults | group, []
        self._check(values := self.read(given), given, number)
        NUMBER.clean(values.get("lr", 0), f"lr in parameter group {number}")
        for branch, places in self._by_branch(given).items():
            branch.refuse_ambiguous(values)
            own = {k: x for k, x in given.items() if k not in values or branch.takes(k, values[k])}
            for key in {"params", "param_names"} & own.keys():
                own[key] = [given[key][i] for i in places]
            # An option may have several keys. The group's own replaces the others.
            named = {name for key in self.read(group) for name in branch.names_for(key)}
            for key in [x for x in defaults if x not in group and named & branch.names_for(x)]:
                if branch.names_for(key) <= named:
                    del own[key]
            found.append({**branch.defaults, **own, FORMAT: 2})
        return found

    def entries(self, groups: list[Group]) -> dict[str, Entry]:
        """The groups' numbers. A group is named by its first tensor and its size."""
        labels, found = {p.array: p.label for p in self.params}, dict[str, Entry]()
        for group in (x for x in groups if x["params"]):
            for key, value in self.read(group).items():
                if np.asarray(value).dtype.kind in "bif":
                    name = f"{GROUP}{labels[group['params'][0]]}+{len(group['params'])}.{key}"
                    found[name] = _InGroup(name, None, "float64", np.shape(value), None, group, key)
        return found

    def _by_branch(self, group: Group) -> dict[Branch, list[int]]:
        """Places in the group. A tensor that the rule freezes has no branch, and joins another."""
        branches = [self._branch_of.get(x) for x in group["params"]]
        found: dict[Branch, list[int]] = {x: [] for x in self.branches if x in branches}
        found = found or {self.branches[0]: []}
        for i, branch in enumerate(branches):
            found[branch or next(iter(found))].append(i)
        return found

    def _check(self, values: Group, group: Group, number: int) -> None:
        where, branches = f"parameter group {number}", self._by_branch(group)
        if "learning_rate" in values:
            raise ValueError(f"Call the rate lr in {where}, which is what schedulers set.")
        idle = (FORMAT, LR_IS_FACTOR, *(() if values.get("weight_decay") else _DECAY[1:]))
        for key, value in values.items():
            if key not in idle and not any(branch.takes(key, value) for branch in branches):
                raise ValueError(
                    f"{self._rule!r} has no option for {key!r}, which is {value!r} in {where}. "
                    "Choose a rule that has it, or use a wrapper with only= for those parameters."
                )
        for branch in branches:
            options, tensors = branch.options(values, where), set(group["params"])
            if not branch.decay or not options.get("weight_decay"):
                continue
            changed = {x for x in _DECAY if options.get(x, branch.own[x]) != branch.own[x]}
            is_spared = tensors and tensors.isdisjoint(p.array for p in branch.decay.chosen)
            if "decoupled_weight_decay" in changed or (changed and is_spared):
                raise ValueError(
                    f"{branch.decay.scope} cannot give {where} the weight decay that it asks for. "
                    "Leave that wrapper out, and set weight_decay in each group."
                )


def keys_of(rule: Rule[...]) -> set[str]:
    ours = (name for x in walk(rule) for name in x.definition.kinds)
    return {*TORCH_KEYS, FORMAT, LR_IS_FACTOR, *ours}


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """A lazy module's parameter has none until its first input."""
    return () if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def tensors_in(groups: Iterable[Group]) -> list[torch.Tensor]:
    return list(chain.from_iterable(group["params"] for group in groups))


def _parameters(names: Mapping[torch.Tensor, str | None]) -> list[Parameter]:
    """If a name is repeated, selectors still see it, but all are labelled by number."""
    unique, found = len(set(names.values()) - {None}) == len(names), []
    for i, (x, name) in enumerate(names.items()):
        label, dtype = str(name) if unique else f"#{i}", str(x.dtype).removeprefix("torch.")
        p = standing_for(x, i, name, label, shape_of(x), dtype)
        found.append(replace(p, sharded_axis=sharded_axis(x)) if is_dtensor(x) else p)
    return found


@dataclass(eq=False)
class _InGroup(Entry):
    group: Group
    key: str

    def read(self) -> np.ndarray:
        return np.array(_plain(self.group[self.key]), "float64")

    def write(self, value: np.ndarray) -> None:
        old, new = self.group[self.key], _plain(value.tolist())
        if torch.is_tensor(old):
            old.fill_(new)
        else:
            self.group[self.key] = type(old)(new) if isinstance(old, int) and new % 1 == 0 else new


def _plain(value: object) -> Any:
    """torch allows a tensor for a number, and its schedulers then write to it in place."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value
