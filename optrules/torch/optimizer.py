"""`optrules.torch.Optimizer`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from optrules.arrays.array_step import printable
from optrules.calling.rules import Rule
from optrules.defining.spelling import suggestion
from optrules.records.entries import Entry
from optrules.records.record import Record
from optrules.released.torch_groups import FORMAT, unsplit, upgraded
from optrules.runs.snapshots import matched, restore
from optrules.torch.branches import HINTS
from optrules.torch.engine import Engine, is_frozen
from optrules.torch.param_groups import Group, Grouping, keys_of, tensors_in
from optrules.torch.tensor_state import Slots

Owner: TypeAlias = torch.Tensor | str  # Of some state: a parameter, or `_WHOLE_MODEL`.
_WHOLE_MODEL = "model"
Loss = TypeVar("Loss")
# Where `sgd`, `rmsprop`, `lars` and `rprop` keep their state without `as_torch`.
_NOT_AS_TORCH = (".velocity", ".gain")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs `rule`, with all its wrappers, as fused kernels.

    Args:
        rule: Any rule or stack, such as `clip(nan_guard(adamw))`. Wrappers span all the groups.
        params: `parameters()`, `named_parameters()`, or a list of parameter groups. Selectors such
            as `only="*.bias"` need the names.
        **defaults: Options for every group, by torch's names or the rule's own: `lr=3e-4`.
    """

    param_groups: list[Group]
    defaults: Group
    state: dict[Owner, Slots]
    _given_defaults: Group
    _shown: Group

    def __init__(self, rule: Rule[...], params: Iterable[object], **defaults: object) -> None:
        self._start(printable(rule), defaults, [])
        known = keys_of(self._rule) | HINTS
        for key in defaults.keys() - known:
            raise TypeError(f"{self._rule!r} has no option {key!r}. {suggestion(key, known)}")
        self._is_made = False  # Selectors need all the groups at once.
        super().__init__(params.items() if isinstance(params, Mapping) else params, {})
        self._is_made = True
        self._take_in(0)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, which count their steps from 0. The others keep their state."""
        with self._undone_on_error():
            changed = {k: x for k, x in self.defaults.items() if x is not self._shown.get(k)}
            self._given_defaults = self._given_defaults | changed
            self.defaults = {}  # Each branch of a partition has its own.
            super().add_param_group(param_group)
            if self._is_made:
                self._take_in(len(self.param_groups) - 1)

    def step(
        self, closure: Callable[[], Loss] | None = None, *, loss: object = None
    ) -> Loss | None:
        """Step the parameters that have a gradient, and return what `closure` does.

        A rule that needs the loss takes it from `closure`, or else from `loss`.
        """
        returned = None
        if closure is not None:
            with torch.enable_grad():
                loss = returned = closure()
        self._refuse_while_averaged("step")
        if engine := self._current():
            engine.step(loss)
        return returned

    def state_dict(self) -> dict[str, Any]:
        """torch's usual dict, with copies of the state by parameter number and under "model"."""
        self._refuse_while_averaged("be saved or copied")
        copies: dict[Owner, Slots] = defaultdict(dict)
        for (owner, slot), entry in self._entries().items():
            if isinstance(owner, str) or self.state.get(owner):
                copies[owner][slot] = torch.from_numpy(np.array(entry.read()))
        live = self.state
        try:
            self.state = copies
            return super().state_dict()
        finally:
            self.state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Check the state, and then load it and the groups' options."""
        saved, live = state_dict["param_groups"], self.state
        with self._undone_on_error():
            if is_old := FORMAT not in saved[0]:
                self.param_groups = unsplit(self._grouped().params, saved)
                saved = upgraded(self._rule, saved)
            super().load_state_dict({**state_dict, "param_groups": saved, "state": {}})
            self.state = live
            owners = dict(zip(tensors_in(saved), tensors_in(self.param_groups), strict=True))
            self._load({owners.get(key, key): x for key, x in state_dict["state"].items()}, is_old)

    def __getstate__(self) -> dict[str, object]:
        """For `copy.deepcopy` and pickle."""
        made = self._rule, self._given_defaults, self._order, self.state_dict()["state"]
        return super().__getstate__() | {"state": defaultdict(dict), "_made": made}

    def __setstate__(self, state: dict[str, Any]) -> None:
        made, old = state.pop("_made", None), state.pop("_saved", None)
        super().__setstate__(state)  # `load_state_dict` also comes here, with neither.
        if old:
            made = *old[:2], [], defaultdict(dict)
            for (owner, slot), value in old[2].items():
                made[3][owner][slot] = value
            self.param_groups = upgraded(old[0], self.param_groups)
        if made:
            self._start(*made[:3])
            owners = dict(enumerate(tensors_in(self.param_groups)))
            self._load({owners.get(key, key): x for key, x in made[3].items()}, bool(old))

    @property
    def optrules_records(self) -> list[Record]:
        if (engine := self._current()) is None:
            raise ValueError("Every parameter is frozen, so this optimizer has no state yet.")
        return [engine.record]

    @property
    def optrules_entries(self) -> dict[str, Entry]:
        """What `optrules.save` keeps beside the rule's state, since schedulers change it."""
        return self._grouped().entries(self.param_groups)

    @contextmanager
    def optrules_loading(self, names: Collection[str]) -> Iterator[None]:
        """Make room for entries of these names, while `optrules.load` runs."""
        with self._undone_on_error():
            tensors, slots = {p.label: p.array for p in self._grouped().params}, defaultdict(list)
            for slot, _, label in (name.removesuffix("]").partition("[") for name in names):
                if label in tensors:
                    slots[tensors[label]].append(slot)
            self._expect(slots)
            yield

    def _start(self, rule: Rule[...], defaults: Group, order: list[torch.Tensor]) -> None:
        self._rule, self._given_defaults, self._order, self._is_made = rule, defaults, order, True
        self._shown = dict(getattr(self, "defaults", {}))  # To notice the user's changes to it.
        self._grouping: Grouping | None = None
        self._engine: Engine | None = None
        self._of_model: Slots = {}
        self._expected: Collection[torch.Tensor] = ()  # Those that a load is about to give state.

    def _refuse_while_averaged(self, action: str) -> None:
        if self._engine:
            self._engine.record.refuse_while_averaged(action)

    def _take_in(self, first: int) -> None:
        """Split the groups from `first` on among a partition's branches, and give them defaults."""
        grouping, groups = self._grouped(), self.param_groups[:first]
        for number, group in enumerate(self.param_groups[first:], first):
            own, *others = grouping.split(group, self._given_defaults, number)
            group.clear()  # It stays the user's own dict, as in torch.
            group.update(own)
            groups += [group, *others]
        self.param_groups[:] = groups
        self.defaults = grouping.branches[0].defaults | self._given_defaults
        if len(grouping.branches) > 1:  # A scheduler looks here for what to cycle in every group.
            self.defaults = {"lr": self.defaults["lr"], "momentum": None}
        self._shown = dict(self.defaults)
        self._current()

    def _grouped(self) -> Grouping:
        old, groups = self._grouping, self.param_groups
        if old and old.holds(groups) and (self._engine or not old.is_converted()):
            return old
        self._grouping, self._engine = Grouping(self._rule, groups, self._order), None
        self._order = [p.array for p in self._grouping.params]
        return self._grouping

    def _current(self) -> Engine | None:
        """The engine for the groups as they are now, or None while all are frozen."""
        if self._engine and not self._engine.fits(self.state):
            self._engine = None
        grouping = self._grouped()
        if grouping.follow(self.param_groups) or self._engine is None:
            self._engine, group_options = None, grouping.by_parameter(self.param_groups)
            frozen = [p for p in group_options if is_frozen(p.array, self.state)]
            frozen = [p for p in frozen if p.array not in self._expected]
            if len(frozen) == len(group_options):
                return None
            params = grouping.params
            self._engine = Engine(self, self._rule, group_options, params, frozen, self._of_model)
            self._of_model = self._engine.state.of_model
        self._engine.state.follow(self.state)
        return self._engine

    def _entries(self) -> dict[tuple[Owner, str], Entry]:
        """The state that is saved, by tensor and slot."""
        engine = self._current()
        owners: dict[str | None, Owner] = {p.label: p.array for p in self._grouped().params}
        owners[None] = _WHOLE_MODEL
        entries = engine.record.entries if engine else []
        return {(owners[x.label], x.slot): x for x in entries if x.slot and x.saved}

    def _expect(self, slots: Mapping[Owner, Collection[str]]) -> None:
        """State that is about to be loaded decides which tensors have some, and in what form."""
        self._expected = {x for x in slots if torch.is_tensor(x)}
        for group, branches in zip(self.param_groups, self._grouped().group_options, strict=True):
            names = {name for x in group["params"] for name in slots.get(x, ())}
            scopes = [x.scope for x in branches if "as_torch" in x.kinds]
            if names and not any(name.endswith(".own_t") for name in names):
                group[FORMAT] = 1
            if any(scope + slot in names for scope in scopes for slot in _NOT_AS_TORCH):
                group["as_torch"] = False
        if self._engine and not self._expected <= set(self._engine.tensors):
            self._engine = None

    def _load(self, state: Mapping[Owner, Mapping[str, torch.Tensor]], is_old: bool) -> None:
        """`state` is by tensor, and the others are left with none. Format 1 had some for all."""
        self._expect(state)
        labels = {p.array: f"[{p.label}]" for p in self._grouped().params} | {_WHOLE_MODEL: ""}
        values = {
            slot + labels.get(owner, f"[{owner}]"): _array(x)
            for owner, slots in state.items()
            for slot, x in slots.items()
        }
        entries = {
            x.name: x for (owner, _), x in self._entries().items() if is_old or owner in state
        }
        if self._engine is None:
            self._of_model = {x: torch.tensor(value) for x, value in values.items()}
            return
        found = [self._engine.record]
        forms = {name: (str(x.dtype), x.shape) for name, x in values.items()}
        report, *_ = match = matched(found, entries, forms, False, "The state", False)
        if faults := report.missing + report.unexpected + report.mismatched:
            raise ValueError(
                f"This state is not from {self._rule!r} on these parameters, so nothing was "
                "loaded. These entries are missing, unexpected or of another form: "
                f"{', '.join(faults[:8])}."
            )
        self.state.clear()
        fresh = [x for x in found[0].entries if x.slot and not x.label and x not in match.sources]
        restore(found, match._replace(fresh=fresh), lambda name, x: x.write(values[name]))

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        groups = [(group, dict(group)) for group in self.param_groups]
        defaults, state, slots = self.defaults, self.state, dict(self.state)
        try:
            yield
        except Exception:
            for group, values in groups:
                group.clear()
                group.update(values)
            self.param_groups, self.defaults, self.state = [x for x, _ in groups], defaults, state
            state.clear()
            state.update(slots)
            raise
        finally:
            self._expected = ()


def _array(value: object) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
