"""The structure of a stack, before any tensor is traced: its scopes, groups and frozen parameters.

A stack is a chain of layers, the outermost first. Its last is a rule, a foreign callable, or a
partition into further stacks.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optrules.defining.definition import FOREIGN, SELECTORS, AnyRule, Configured, Definition
from optrules.defining.kinds import ByParameter
from optrules.graph import Scalar
from optrules.stacks.parameters import Parameter
from optrules.stacks.selectors import matches, numbers_for, select


@dataclass(eq=False)
class Layer:
    """`scope` starts the names of its state. It acts on `chosen`, none of which is frozen."""

    rule: Any
    scope: str
    chosen: list[Parameter]
    groups: list["Stack"] = field(default_factory=list)
    # The values of its `PerParameter` options.
    numbers: dict[str, dict[Parameter, Any]] = field(default_factory=dict)
    adjustments: dict[Parameter, "Adjustment"] = field(default_factory=dict)

    @property
    def definition(self) -> Definition:
        return definition_for(self.rule)

    @property
    def options(self) -> Mapping[str, Any]:
        return self.rule.options if isinstance(self.rule, Configured) else {}


@dataclass(frozen=True, eq=False)
class Adjustment:
    """What some parameters change in their innermost rule: its rate, and other options."""

    rate_factor: Scalar
    options: Mapping[str, object]


@dataclass
class Stack:
    layers: list[Layer]

    @property
    def all_layers(self) -> list[Layer]:
        return self.layers + [x for group in self.layers[-1].groups for x in group.all_layers]

    @property
    def leaves(self) -> list["Stack"]:
        """The stacks that end in a rule: this one, or else those in its partition."""
        return [x for group in self.layers[-1].groups for x in group.leaves] or [self]

    @property
    def trained(self) -> list[Parameter]:
        return self.layers[-1].chosen


def definition_for(rule: object) -> Definition:
    return rule.definition if isinstance(rule, Configured) else FOREIGN


def chain(rule: object) -> Sequence[Any]:
    return rule.layers if isinstance(rule, Configured) else (rule,)


def members(rule: object) -> list[AnyRule]:
    """The rules of a partition, the default last. Anything else has none."""
    if not isinstance(rule, Configured) or rule.definition.role != "partition":
        return []
    default = rule.options["default"]
    return [each for _, each in rule.options["groups"]] + ([] if default is None else [default])


def walk(rule: object) -> Iterator[Any]:
    """Every layer, in every group."""
    for layer in chain(rule):
        yield layer
        for member in members(layer):
            yield from walk(member)


def own_layers(rule: object) -> list[Configured]:
    """Those that are not another library's."""
    return [x for x in walk(rule) if isinstance(x, Configured)]


def enclosing_clock(slot: str) -> str | None:
    """For the step count of a partition's group, that of the partition, from which it starts."""
    *groups, _, name = ["", *slot.split(".")]
    return ".".join([*groups[1:-1], "partition.t"]) if name == "t" and groups[1:] else None


def resolve(rule: object, params: list[Parameter], frozen: Collection[Parameter] = ()) -> Stack:
    stack = _resolve(rule, params, params, set(frozen), "")
    if not stack.trained:
        raise ValueError(f"{rule!r} freezes every parameter. Leave it something to train.")
    _refuse_misled_searches(stack, [])
    first = sorted(_take_gradient_makers(stack), key=lambda x: -x.definition.runs_first)
    _take_row_choosers(stack, [], first)
    return Stack(first + stack.layers)


def _refuse_misled_searches(stack: Stack, outside: list[Layer]) -> None:
    layers = outside + stack.layers
    path = [x.definition for x in layers]
    for i, search in enumerate(path):
        if not search.searches:
            continue
        searched = set(layers[i].chosen)
        for x, layer in zip(path, layers, strict=True):
            if x.projects and not x.bounds and searched.intersection(layer.chosen):
                raise ValueError(
                    f"{search.name} cannot search within {x.name}, and would end at a wrong point. "
                    "It takes only bounds. Write the parameters so that they always meet the "
                    "constraint, or use a rule with no search."
                )
        if names := [x.name for x in path[i:] if x.projects]:
            raise ValueError(
                f"{search.name} would stretch a step past {names[0]}. Put {names[0]} outside."
            )
        if names := [x.name for x in path if x.changes_loss]:
            raise ValueError(
                f"{search.name} judges a step by the loss of one call, but {names[0]} gives the "
                f"gradients of another loss. Build that loss yourself, and leave {names[0]} out."
            )
    for group in stack.layers[-1].groups:
        _refuse_misled_searches(group, layers)


def _take_gradient_makers(stack: Stack) -> list[Layer]:
    """Take out those that make the gradient anew, and so discard the work of any outside them."""
    taken = [x for x in stack.layers[:-1] if x.definition.runs_first]
    stack.layers = [x for x in stack.layers if x not in taken]
    return taken + [x for group in stack.layers[-1].groups for x in _take_gradient_makers(group)]


def _take_row_choosers(stack: Stack, outside: list[Layer], taken: list[Layer]) -> None:
    """Take out each wrapper that chooses rows, if it can run first and spare others the table."""
    kept: list[Layer] = []
    for layer in stack.layers[:-1]:
        variables = set(layer.definition.tables(layer.options))
        tables = {p for p in layer.chosen if p.variable in variables}
        around = (x for x in outside + kept if tables.intersection(x.chosen))
        movable = tables and all(x.definition.ignores_zeros for x in around)
        (taken if movable else kept).append(layer)
    stack.layers[:-1] = kept
    for group in stack.layers[-1].groups:
        _take_row_choosers(group, outside + kept, taken)


def _resolve(
    rule: object,
    params: list[Parameter],
    model: list[Parameter],
    frozen: set[Parameter],
    prefix: str,
) -> Stack:
    """Selectors must match something in the whole `model`, and act within `params`."""
    rules = chain(rule)
    names = [definition_for(x).name for x in rules]
    layers = []
    for i, (each, name) in enumerate(zip(rules, names, strict=True)):
        # Counted from the inside, so that adding a wrapper renames no state.
        scope = prefix + name + (f"_{names[i:].count(name)}" if name in names[i + 1 :] else "")
        layers.append(layer := Layer(each, scope, params))
        if i < len(rules) - 1:
            layer.chosen = select(scope, params, model, *map(layer.options.get, SELECTORS))
            if layer.definition.freezes:
                frozen = frozen.union(layer.chosen)
        for option, value in layer.options.items():
            if isinstance(kind := layer.definition.kinds[option], ByParameter):
                where = f"{scope}'s {option}"
                layer.numbers[option] = numbers_for(value, kind, layer.chosen, model, where)
    trained = set(params) - frozen
    if members(rules[-1]):
        groups = [
            _resolve(member, group, model, frozen, f"{prefix}{name}.")
            for name, member, group in _groups(rules[-1], params, model)
        ]
        layers[-1].groups = [group for group in groups if group.trained]
        trained = {p for group in groups for p in group.trained}
    for layer in layers:
        layer.chosen = [p for p in layer.chosen if p in trained]
    return Stack([layer for layer in layers[:-1] if layer.chosen] + layers[-1:])


def _groups(
    partition: Configured, params: list[Parameter], model: list[Parameter]
) -> Iterator[tuple[str, AnyRule, list[Parameter]]]:
    left = params
    for number, (selector, rule) in enumerate(partition.options["groups"]):
        found = matches(selector, model, "partition's selector")
        if not (group := [p for p in left if p in found]):
            raise ValueError(
                f"partition's selector={selector!r} matches only parameters that have another "
                "rule. Each gets the first rule that matches it, so put narrow selectors first."
            )
        left = [p for p in left if p not in found]
        yield f"group{number}", rule, group
    if left and partition.options["default"] is None:
        labels = ", ".join(p.label for p in left)
        raise ValueError(f"partition has no rule for: {labels}. Add a selector, or default=.")
    if left:
        yield "default", partition.options["default"], left
