"""What one call of a rule made, kept so that its state can be found, saved and read later."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.graph.utils import MissingInputError

from optrules.defining.definition import Configured
from optrules.defining.schedule import value_of
from optrules.graph import Scalar, Tensor
from optrules.graph.precision import wide_literals
from optrules.pickling import Stored
from optrules.records.entries import Entry, InVariable, fields_of
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import Stack, chain, members
from optrules.state.store import Store

if TYPE_CHECKING:
    from optrules.ranks.agreement import Ranks

_INTERPRETED = Mode("py", None)


@dataclass(frozen=True)
class LayerRecord(Stored):
    """A layer of the stack. `group` is the start of its scope, and `labels` what it acts on."""

    group: str
    scope: str
    name: str
    labels: list[str]


@dataclass(eq=False)
class Record(Stored):
    """It holds no rule, because a compiled function must pickle even if its schedule does not.

    `text` is the rule's `repr`, and `outline` that without options. `rates` has each group's
    learning rate, as a number or as an expression of the step count `k`.
    """

    entries: list[Entry]
    text: str
    outline: str
    places: list[LayerRecord] = field(default_factory=list)
    rates: dict[str, Any] = field(default_factory=dict)
    k: Tensor | None = None
    made_at: int = field(default_factory=time.time_ns)
    averaging: bool = False  # Whether `averaged` has swapped the parameters.
    ranks: "Ranks | None" = None  # In a run that spans several processes.
    rank: int = 0
    restored: bool = False  # Whether it was loaded or reset since the ranks last met.
    # What a caller found out about the run, for `metrics` to show while it is at that step.
    figures: tuple[int, Mapping[str, object]] | None = None

    @property
    def labels(self) -> list[str]:
        return [entry.name for entry in self.entries if entry.slot is None]

    @property
    def frozen(self) -> list[Entry]:
        trained = {label for place in self.places for label in place.labels}
        return [x for x in self.entries if self.places and not x.slot and x.label not in trained]

    def add(self, entries: list[Entry], stack: Stack) -> None:
        flags = {f"{x.scope}.{x.definition.guards}" for x in stack.all_layers}
        for entry in entries:
            entry.flags_a_bad_batch = entry.slot in flags and entry.label is None
        self.entries += entries

    def refuse_while_averaged(self, action: str) -> None:
        if self.averaging:
            raise RuntimeError(
                f"The optimizer cannot {action} inside `averaged`, where the parameters are not "
                "those that its state belongs to. Do that outside the block."
            )

    def rate_at(self, group: str, step: int) -> float | None:
        return _evaluated(self.rates[group], self.k, step)

    def within(self, scope: str) -> list[Entry]:
        """The state of one layer."""
        return [x for x in self.entries if x.scope == scope]

    def attach(self, variable: Tensor) -> None:
        """Travel with a state variable, through merged dicts, compiled functions and pickles."""
        variable.tag.optrules_record = self


def record_of(rule: object, stack: Stack, entries: list[Entry]) -> Record:
    k = pt.lscalar("k")
    record = Record([], repr(rule), _outline(rule), k=k)
    record.add(entries, stack)
    for each in _stacks(stack):
        base = each.layers[-1]
        group = base.scope[: base.scope.rfind(".") + 1]
        for layer in each.layers:
            labels = [p.label for p in layer.chosen]
            record.places.append(LayerRecord(group, layer.scope, _name(layer.rule), labels))
        if not base.groups:
            record.rates[group] = _rate(base.rule, k)
    return record


def shared_entries(params: list[Parameter], store: Store | None) -> list[Entry]:
    found: list[Entry] = [
        InVariable(None, p.label, p.variable.dtype, p.shape, None, p.variable) for p in params
    ]
    for slot in store.slots.values() if store else ():
        region = slot.cell.region
        found.append(InVariable(**fields_of(slot), variable=region.variable, offset=region.offset))
    return found


def rate_by_step(base: object) -> Callable[[int], float | None]:
    """A rule's learning rate after so many steps, or None if only a compiled function can tell."""
    k = pt.lscalar("k")
    return partial(_evaluated, _rate(base, k), k)


def _stacks(stack: Stack) -> Iterator[Stack]:
    yield stack
    for group in stack.layers[-1].groups:
        yield from _stacks(group)


def _rate(base: object, k: Tensor) -> Scalar | None:
    if not isinstance(base, Configured):
        return None
    rate = base.options.get("learning_rate")
    if not callable(rate) or not (kind := base.definition.kinds["learning_rate"]).numeric:
        return rate if isinstance(rate, int | float | pt.TensorVariable) else None
    with wide_literals():
        return value_of(rate, k, kind, "learning_rate")


def _name(layer: object) -> str:
    if isinstance(layer, Configured):
        return layer.definition.name
    # Another library's rule, which may be inside our options or a `functools.partial`.
    inside = getattr(layer, "rule", None) or getattr(layer, "func", None)
    return _name(inside) if inside else f"<{getattr(layer, '__name__', type(layer).__name__)}>"


def _outline(rule: object) -> str:
    first, *rest = chain(rule)
    inside = [first.inner] if rest else members(first)
    return _name(first) + (f"({', '.join(map(_outline, inside))})" if inside else "")


def _evaluated(rate: Any, k: Tensor | None, step: int) -> float | None:
    """Evaluate the rate without compiling. It has no value if it needs one of the call's inputs."""
    if not isinstance(rate, Variable):
        return None if rate is None else float(rate)
    # Reading a random rate must not move its generator on.
    held = tuple(
        (x, x) for x in graph_inputs([rate]) if getattr(x, "default_update", None) is not None
    )
    options = {"mode": _INTERPRETED, "on_unused_input": "ignore", "updates": held}
    try:
        with np.errstate(all="ignore"):
            return float(rate.eval({} if k is None else {k: step}, **options))
    except MissingInputError:
        return None
