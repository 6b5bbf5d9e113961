"""`optrules.torch.Optimizer`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy

from optrules.arrays.array_step import printable
from optrules.calling.rules import Rule
from optrules.defining.spelling import suggestion
from optrules.records.entries import Entry
from optrules.records.record import Record
from optrules.released.torch_groups import FORMAT, unsplit, upgraded
from optrules.torch.branches import HINTS
from optrules.torch.engine import Engine, is_frozen
from optrules.torch.in_backward import BackwardHooks, refuse
from optrules.torch.notes import put_notes, slots_and_notes
from optrules.torch.param_groups import Group, Grouping, keys_of, tensors_in
from optrules.torch.state_dicts import WHOLE_MODEL, exported, load
from optrules.torch.tensor_state import Slots

Loss = TypeVar("Loss")
# Where `sgd`, `rmsprop`, `lars` and `rprop` keep their state without `as_torch`.
_NOT_AS_TORCH = (".velocity", ".gain")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs `rule`, with all its wrappers, as fused kernels.

    Args:
        rule: Any rule or stack, such as `clip(nan_guard(adamw))`. Wrappers span all the groups.
        params: `parameters()`, `named_parameters()`, or a list of parameter groups. Selectors such
            as `only="*.bias"` need the names.
        in_backward: Step each tensor as soon as its gradient is finished, and free that gradient.
            Still call `step()` after each backward pass.
        **defaults: Options for every group, by torch's names or the rule's own: `lr=3e-4`.
    """

    param_groups: list[Group]
    defaults: Group
    state: dict[torch.Tensor, Slots]
    _given_defaults: Group
    _shown: Group

    def __init__(
        self,
        rule: Rule[...],
        params: Iterable[object],
        *,
        in_backward: bool = False,
        **defaults: object,
    ) -> None:
        self._start(printable(rule), defaults, [], in_backward)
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

    @torch.compiler.disable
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
        if self._hooks:
            self._finish_backward(self._hooks)
        else:
            self._step_all(loss)
        return returned

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, a tensor whose gradient is set to zero goes on stepping."""
        super().zero_grad(set_to_none)
        if self._hooks:
            self._hooks.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """torch's usual dict. Where torch has the same rule, it has the same keys."""
        self._refuse_while_averaged("be saved or copied")
        engine = self._current()

        def export(_: object, found: dict[str, Any]) -> None:
            tensors = tensors_in(self.param_groups)
            own = exported(engine, tensors) if engine else {}
            put_notes(own, slots_and_notes(found["state"], range(len(tensors)))[1])
            found["state"] = own

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Check the state, and then load it and the groups' options. It may be `torch.optim`'s."""
        live, taken = self.state, {}

        # torch would cast all state to its parameter's dtype, so it gets only the groups.
        def take(_: object, given: dict[str, Any]) -> dict[str, object]:
            if not {"state", "param_groups"} <= given.keys():
                raise ValueError(
                    "An optimizer's state dict has the keys state and param_groups, but this has "
                    f"{', '.join(map(str, list(given)[:5]))}."
                )
            groups = given["param_groups"]
            if WHOLE_MODEL in given["state"]:
                self.param_groups = unsplit(self._grouped().params, groups)
                groups = upgraded(self._rule, groups)
            taken.update(given)
            return {**given, "param_groups": [{FORMAT: 2, **x} for x in groups], "state": {}}

        def put(_: object) -> None:
            self.state = live
            is_foreign = not any(FORMAT in x for x in taken["param_groups"])
            self._load(taken["state"], tensors_in(taken["param_groups"]), is_foreign)
            if self._hooks:  # The load undoes a backward pass that was cut short.
                self._hooks.forget()

        with (
            self._undone_on_error(),
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, object]:
        """For `copy.deepcopy` and pickle."""
        made = self._rule, self._given_defaults, self._order, bool(self._hooks)
        return super().__getstate__() | {
            "state": defaultdict(dict),
            "_made": (*made, self.state_dict()["state"]),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        made, old = state.pop("_made", None), state.pop("_saved", None)
        super().__setstate__(state)  # `load_state_dict` also comes here, with neither.
        if old:
            made = *old[:2], [], False, defaultdict(dict)
            for (owner, slot), value in old[2].items():
                made[4][owner][slot] = value
            self.param_groups = upgraded(old[0], self.param_groups)
        if made:
            self._start(*made[:4])
            self._load(made[4], range(len(tensors_in(self.param_groups))))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` asks this first."""
        if self._hooks:
            refuse("GradScaler has not unscaled it by then. Use bfloat16, which needs no scaling")
        return False

    @property
    def optrules_records(self) -> list[Record]:
        if (engine := self._current()) is None:
            raise ValueError("Every parameter is frozen, so this optimizer has no state yet.")
        return [engine.record]

    @property
    def optrules_entries(self) -> dict[str, Entry]:
        """What `optrules.save` keeps beside the rule's state, since schedulers change it."""
        if self._engine and self._engine.is_sharded:
            raise ValueError(
                "This optimizer is sharded. Save it with torch.distributed.checkpoint."
            )
        return self._grouped().entries(self.param_groups)

    @contextmanager
    def optrules_loading(self, names: Collection[str]) -> Iterator[None]:
        """Make room for entries of these names, while `optrules.load` runs."""
        with self._undone_on_error():
            tensors, slots = {p.label: p.array for p in self._grouped().params}, defaultdict(list)
            for slot, _, label in (name.removesuffix("]").partition("[") for name in names):
                if label in tensors:
                    slots[tensors[label]].append(slot.partition(":")[0])
            self._expect(slots)
            for group in self.param_groups:
                own = [name for x in group["params"] for name in slots.get(x, ())]
                if own and not any(name.endswith(".own_t") for name in own):
                    group[FORMAT] = 1
            yield

    def _start(
        self, rule: Rule[...], defaults: Group, order: list[torch.Tensor], in_backward: bool
    ) -> None:
        self._rule, self._given_defaults, self._order, self._is_made = rule, defaults, order, True
        self._shown = dict(getattr(self, "defaults", {}))  # To notice the user's changes to it.
        self._hooks = BackwardHooks(self._step_one) if in_backward else None
        self._values_in_backward: list[Group] = []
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
        if self._hooks and any(x.is_meta or is_lazy(x) for x in tensors_in(groups)):
            raise ValueError("in_backward needs parameters that are neither lazy nor on meta.")
        self._current()

    def _step_all(self, loss: object) -> None:
        if (engine := self._current()) is None:
            return
        try:
            return engine.step(loss)
        except (TypeError, ValueError):
            if not self._is_outgrown(engine):  # Looking only now spares every other step a pass.
                raise
        self._engine = None
        self._step_all(loss)

    def _is_outgrown(self, engine: Engine) -> bool:
        """Whether a gradient has turned sparse, or a parameter has another shape or dtype."""
        return engine.misses_sparse_rows() or self._grouped().is_converted()

    def _step_one(self, tensor: torch.Tensor, is_first: bool) -> None:
        self._refuse_while_averaged("step")
        engine = self._engine
        if is_first or engine is None or tensor.grad.is_sparse or tensor in engine.sparse:
            engine, self._values_in_backward = self._current(), self._values()
        if engine and tensor in engine.places:
            engine.step_one(engine.places[tensor])

    def _finish_backward(self, hooks: BackwardHooks) -> None:
        if (stepped := hooks.finish()) and self._values() != self._values_in_backward:
            refuse(
                "a group's options then changed before step(). Set them before the backward pass"
            )
        if engine := self._current():
            engine.step_rest(stepped, hooks.zeroed)

    def _values(self) -> list[Group]:
        return list(map(self._grouped().read, self.param_groups))

    def _grouped(self) -> Grouping:
        old, groups = self._grouping, self.param_groups
        if old and old.holds(groups) and (self._engine or not old.is_converted()):
            return old
        self._grouping, self._engine = Grouping(self._rule, groups, self._order), None
        self._order = [p.array for p in self._grouping.params]
        return self._grouping

    def _current(self) -> Engine | None:
        """The engine for the groups as they are now, or None while all are frozen."""
        old, is_moved = self._engine, False
        if old:
            is_moved = not old.state.is_unchanged(self.state)
            if not old.fits(self.state) or ((is_moved or self._hooks) and self._is_outgrown(old)):
                self._engine = None
        grouping = self._grouped()
        if grouping.follow(self.param_groups) or self._engine is None:
            self._engine, group_options = None, grouping.by_parameter(self.param_groups)
            frozen = [p for p in group_options if is_frozen(p.array, self.state)]
            frozen = [p for p in frozen if p.array not in self._expected]
            if len(frozen) == len(group_options):
                return None
            params, in_backward = grouping.params, bool(self._hooks)
            self._engine = Engine(
                self, self._rule, group_options, params, frozen, self._of_model, in_backward
            )
            self._of_model = self._engine.state.of_model
            if self._hooks:
                self._hooks.watch(self._engine.tensors)
        elif is_moved:
            self._engine.state.take_up(self.state)
        return self._engine

    def _expect(self, slots: Mapping[torch.Tensor, Collection[str]]) -> None:
        """State that is about to be loaded decides which tensors have some, and in what form."""
        self._expected = {x for x in slots if torch.is_tensor(x)}
        for group, branches in zip(self.param_groups, self._grouped().group_options, strict=True):
            names = {name for x in group["params"] for name in slots.get(x, ())}
            scopes = [x.scope for x in branches if "as_torch" in x.kinds]
            if any(scope + slot in names for scope in scopes for slot in _NOT_AS_TORCH):
                group["as_torch"] = False
        if self._engine and not self._expected <= set(self._engine.tensors):
            self._engine = None

    def _load(
        self, state: Mapping[object, Slots], keys: Iterable[object], is_foreign: bool = False
    ) -> None:
        """`keys` are those that `state` would have for the groups' tensors, in order."""
        tensors = dict(zip(keys, tensors_in(self.param_groups), strict=True))
        tensors |= {str(key): x for key, x in tensors.items()}  # As a JSON file gives them.
        parts = slots_and_notes(state, {*tensors, WHOLE_MODEL}, is_foreign)
        slots, notes = ({tensors.get(key, key): x for key, x in part.items()} for part in parts)
        self._expect(slots)
        if engine := self._current():
            load(engine, slots, is_old=WHOLE_MODEL in state)
        put_notes(self.state, notes)

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        kept = self.param_groups[:], self.defaults, self.state
        dicts = [*self.param_groups, self.state, *self.state.values()]
        contents = [(x, dict(x)) for x in dicts if isinstance(x, dict)]
        try:
            yield
        except Exception:
            for each, values in contents:
                each.clear()
                each.update(values)
            self.param_groups, self.defaults, self.state = kept
            raise
        finally:
            self._expected = ()
