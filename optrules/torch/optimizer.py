"""`optrules.torch.Optimizer`."""

from collections.abc import Callable, Mapping
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch

from optrules import optimizer
from optrules.arrays.standalone import printable
from optrules.core.arguments import Adjustment, Parameter
from optrules.core.entries import Entry
from optrules.core.record import Record
from optrules.core.rules import Rule
from optrules.runs.snapshots import matched, restore
from optrules.torch.groups import Groups

_WHOLE_MODEL = "model"


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs `rule`, with all its wrappers, as fused kernels.

    Args:
        rule: Any rule or stack, such as `clip(nan_guard(adamw))`. Wrappers span all the groups.
        params: `parameters()`, `named_parameters()`, or a list of parameter groups. Selectors such
            as `only="*.bias"` need the names.
        **defaults: Options for every group, by torch's names or the rule's own: `lr=3e-4`.
    """

    param_groups: list[dict[str, Any]]

    def __init__(self, rule: Rule[Any], params: Any, **defaults: Any) -> None:
        self._rule = printable(rule)
        self._groups = Groups(self._rule)
        self._arrays: Any = None
        self._groups.refuse_unknown(defaults)
        self._given_defaults = defaults
        params = params.items() if isinstance(params, Mapping) else params
        super().__init__(params, self._groups.defaults | defaults)
        self._current()

    @property
    def optrules_records(self) -> list[Record]:
        return self._current().optrules_records

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. The state of the others is kept, and so is the step count."""
        if not self._groups.has_rate and "lr" in {*param_group, *self._given_defaults}:
            raise ValueError(
                f"{self._rule!r} has no single constant rate for lr to replace. Set the rate in "
                "the rule, and use scale_rate for some parameters."
            )
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:
        """Step the parameters that have a gradient, and return what `closure` does.

        A rule that needs the loss takes it from `closure`, or else from `loss`.
        """
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        arrays, first, stream = self._current(), self._tensors[0], None
        if first.is_cuda:
            stream = torch.cuda.current_stream(first.device).cuda_stream
        arrays.step(list(map(attrgetter("grad"), self._tensors)), loss=loss, stream=stream)
        return None if closure is None else loss

    def state_dict(self) -> dict[str, Any]:
        """torch's usual dict, with copies of the state by parameter number and under "model"."""
        for (owner, slot), entry in _state(self._current()).items():
            key = owner if owner == _WHOLE_MODEL else self._tensors[owner]
            self.state[key][slot] = torch.from_numpy(np.array(entry.read()))
        try:
            return super().state_dict()
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Check the state, and then load it and the groups' options."""
        values = {
            (owner, slot): x.detach().cpu().numpy() if torch.is_tensor(x) else np.asarray(x)
            for owner, slots in state_dict["state"].items()
            for slot, x in slots.items()
        }
        before: Any = self.param_groups
        try:
            super().load_state_dict({**state_dict, "state": {}})
            _load(self._current(), values)
        except Exception:
            self.param_groups = before
            raise

    def __getstate__(self) -> dict[str, Any]:
        """For `copy.deepcopy` and pickle."""
        kept = {key: np.array(x.read()) for key, x in _state(self._current()).items()}
        return super().__getstate__() | {"_saved": (self._rule, self._given_defaults, kept)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("_saved", None)  # `load_state_dict` also comes here, with none.
        super().__setstate__(state)
        if saved:
            self._rule, self._given_defaults, values = saved
            self._groups, self._arrays = Groups(self._rule), None
            _load(self._current(), values)

    def _current(self) -> "_Grouped":
        """The optimizer for the groups as they are now. It is rebuilt only if it must be."""
        self._groups.follow(self.param_groups)
        groups, old = self.param_groups, self._arrays
        tensors = list(chain.from_iterable(group["params"] for group in groups))
        if old is None or not old.fits(tensors, self._groups.adjustments):
            self._arrays = _Grouped(self._rule, groups, self._groups.adjustments)
            if old is not None:
                _carry_over(old, self._arrays)
        self._tensors = tensors
        return self._arrays


class _Grouped(optimizer.Optimizer):
    def __init__(self, rule: Rule[Any], groups: list[Any], adjustments: list[Adjustment]) -> None:
        tensors = [p for group in groups for p in group["params"]]
        names = [name for group in groups for name in group.get("param_names", ())]
        self._by_group = adjustments
        self._sizes = [len(group["params"]) for group in groups]
        self._home = [(x.device, x.dtype) for x in tensors[:1]]
        named = dict(zip(names, tensors, strict=False))
        super().__init__(rule, named if len(named) == len(tensors) else tensors)
        (record,) = self.optrules_records
        for group, rate in record.rates.items():
            if rate is not None:
                rate = adjustments[0].options.get("learning_rate", rate)
                record.rates[group] = rate * adjustments[0].rate_factor

    def fits(self, tensors: list[Any], adjustments: list[Adjustment]) -> bool:
        """`model.to(device)` keeps the parameters, but their state must follow them."""
        if adjustments != self._by_group or len(tensors) != len(self._given):
            return False
        homes = [(x.device, x.dtype) for x in tensors[:1]]
        return homes == self._home and all(map(is_, tensors, self._given))

    def _adjustments(self) -> Mapping[Parameter, Adjustment]:
        each = (x for x, size in zip(self._by_group, self._sizes, strict=True) for _ in range(size))
        return dict(zip(self._params, each, strict=True))


def _state(arrays: _Grouped) -> dict[tuple[Any, str], Entry]:
    """By slot and by the parameter's number, as torch has it, so that names may change."""
    owners: dict[Any, Any] = {p.label: p.position for p in arrays._params} | {None: _WHOLE_MODEL}
    (record,) = arrays.optrules_records
    return {(owners[x.label], x.slot): x for x in record.entries if x.slot and x.saved}


def _load(arrays: _Grouped, values: Mapping[tuple[Any, str], np.ndarray]) -> None:
    entries = {f"{slot}[{owner}]": x for (owner, slot), x in _state(arrays).items()}
    named = {f"{slot}[{owner}]": x for (owner, slot), x in values.items()}
    forms = {name: (str(x.dtype), x.shape) for name, x in named.items()}
    report = matched(arrays.optrules_records, entries, forms, False, "The state", False)
    if faults := report.missing + report.unexpected + report.mismatched:
        raise ValueError(
            f"This state is not from {arrays._rule!r} on these parameters, so nothing was loaded. "
            f"These entries are missing, unexpected or of another form: {', '.join(faults[:8])}."
        )
    restore(arrays.optrules_records, entries, report.loaded, lambda name, x: x.write(named[name]))


def _carry_over(old: _Grouped, new: _Grouped) -> None:
    positions: dict[Any, Any] = {id(x): i for i, x in enumerate(new._given)}
    moved: dict[Any, Any] = {i: positions.get(id(x)) for i, x in enumerate(old._given)}
    entries = _state(new)
    for (owner, slot), entry in _state(old).items():
        target = entries.get((moved.get(owner, owner), slot))
        if target is not None and target.shape == entry.shape:
            target.write(entry.read())
