"""Runs a stack of wrappers and a rule on symbolic tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors

from optrules.defining.definition import FOREIGN, Configured, OptionValues
from optrules.defining.kinds import Kind, Numeric
from optrules.defining.schedule import value_of
from optrules.fusion.base import DataflowOp
from optrules.graph import Scalar, Shape, Tensor
from optrules.graph.checks import shape_checks
from optrules.graph.precision import as_given, settle, wide_literals
from optrules.graph.step_number import step_number
from optrules.graph.tracing_flags import tracing_flags
from optrules.interop.foreign_rules import foreign_updates
from optrules.plan.lifting import Region
from optrules.records.record import Record
from optrules.rows.mixing import NeedsWholeTable, require_whole
from optrules.rows.stepping import RowStepping
from optrules.stacks.parameters import Arguments, Parameter
from optrules.stacks.stack import Adjustment, Layer, Stack
from optrules.state.access import State
from optrules.state.slots import Slot, Storage, conformed
from optrules.state.store import Store
from optrules.tracing.context import (
    Condition,
    Context,
    Handover,
    Outcome,
    Tensors,
    both,
    either,
    zero_unless,
)
from optrules.tracing.inner import run_wrapper, with_rates_scaled
from optrules.tracing.objective import Objective


class LatePass(Protocol):
    """A feature's work on a step that has been traced. Only a PyTensor function can run it."""

    def connect(
        self, values: Mapping[Tensor, Tensor], traced: "Traced", op: type[DataflowOp] | None
    ) -> dict[Tensor, Tensor]:
        """The step's updates, changed."""

    def start(self, traced: "Traced", rule: Configured, record: Record) -> None:
        """Called once the state has its first values."""


@dataclass
class Traced:
    """One step as a plain graph. It does not write frozen parameters.

    `regions` holds the tensors that it starts from, of which `from_batch` depend on the data.
    `parts` names what each schedule, rule and wrapper made, with a part always after those that it
    draws on. `other_updates` are those of another library's state.
    """

    store: Store
    writes: list[tuple[Region, Tensor]] = field(default_factory=list)
    regions: dict[Tensor, Region] = field(default_factory=dict)
    from_batch: set[Tensor] = field(default_factory=set)
    parts: list[tuple[str, Tensor]] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    other_updates: dict[Tensor, Tensor] = field(default_factory=dict)
    passes: list[LatePass] = field(default_factory=list)


def trace(stack: Stack, arguments: Arguments, store: Store, kind: type[Tensor] = Tensor) -> Traced:
    """The rules see each parameter as a tensor of the class `kind`."""
    tracer = Tracer(arguments, traced := Traced(store))
    with wide_literals():
        tensors, grads = tracer.read_inputs(stack.trained, kind)
        loss = arguments.loss
        loss = None if loss is None else tracer.given(loss, ()).astype("float64")
        clock, factors = tracer.clock(stack.layers[-1]), dict[Parameter, Scalar]()
        for base in (leaf.layers[-1] for leaf in stack.leaves):
            factors |= {p: x.rate_factor for p, x in base.adjustments.items()}
            for p in base.chosen:
                store.count_steps(base.scope, p)
        context = Context(tensors, {p: tracer.presence(p) for p in tensors}, *clock, loss, factors)
        steps = tracer.steps(stack.layers, context, grads).steps
        traced.writes += [(traced.regions[x], settle(x + steps[p])) for p, x in tensors.items()]
    store.allocate()
    traced.writes += [(cell.region, cell.new) for cell in store.cells]
    traced.regions |= {cell.old: cell.region for cell in store.cells}
    traced.parts += [(cell.name, cell.new) for cell in reversed(store.cells)]
    return traced


class Tracer:
    """Fills in `traced`, one layer at a time."""

    def __init__(self, arguments: Arguments, traced: Traced) -> None:
        self.arguments, self.traced = arguments, traced
        self.store, self.regions = traced.store, traced.regions
        self.rows = RowStepping(self.store, self.regions)

    def read_inputs(self, trained: list[Parameter], kind: type[Tensor]) -> tuple[Tensors, Tensors]:
        """The parameters and the gradients, with static shapes."""
        given = self.arguments.grads
        own = [Region(p.variable, p.shape, p.position, f"Parameter {p.label}") for p in trained]
        of_grads = [
            Region(given[p.position], p.shape, p.position, f"The gradient of {p.label}")
            for p in trained
        ]
        self.store.checked = shape_checks([(x.variable, x.shape, x.label) for x in own + of_grads])
        tensors, grads = {}, {}
        for p, region, of_grad in zip(trained, own, of_grads, strict=True):
            node = self.store.checked(region.variable, p.shape).owner
            tensor = kind(node.out.type, None, name=p.label)
            tensors[p] = as_given(Apply(node.op, node.inputs, [tensor]).out)
            grad = as_given(self.store.checked(of_grad.variable, p.shape))
            self.regions |= {tensor: region, grad: of_grad}
            self.traced.from_batch.add(grad)
            grads[p] = grad.astype(p.variable.dtype)
        return tensors, grads

    def presence(self, p: Parameter) -> Condition:
        if (flags := self.arguments.present) is None:
            return None
        view = as_given(flags[p.position])
        shape = (len(self.arguments.params),)
        self.regions[view] = Region(flags, (), p.position, "the presence", p.position, shape)
        return view

    def clock(self, base: Layer) -> tuple[Tensor, Tensor]:
        """The count of steps taken, and this step's number."""
        slot = self.store.counter(f"{base.scope}.t", None)
        return slot.old, step_number(slot.new)

    def close(
        self,
        layer: Layer,
        ran: Mapping[Parameter, Condition],
        present: Mapping[Parameter, Condition],
    ) -> None:
        """Store a layer's state. That of a parameter moves only if it was present."""
        anything = either([ran[p] for p in layer.chosen])
        condition = cache(lambda p: both(ran[p], present[p]))
        for slot in self.store.by_scope[layer.scope]:
            if slot.param is None:
                slot.close(anything, slot.old)
            else:
                slot.close(condition(slot.param), self.store.own_t[slot.param])

    def steps(self, layers: Sequence[Layer], context: Context, grads: Tensors) -> Outcome:
        """Run the first of the layers, and through it the rest."""
        try:
            if len(layers) > 1:
                return run_wrapper(self, layers, context, grads)
            return self._innermost(layers, context, grads)
        except NeedsWholeTable as error:
            raise ValueError(
                f"{layers[0].scope} needs the whole of {error} at every call, but inside "
                "sparse_rows it would get only some rows. Keep it from the table with "
                "exclude= or partition."
            ) from None

    def _innermost(self, layers: Sequence[Layer], context: Context, grads: Tensors) -> Outcome:
        if layers[0].groups:
            return self._partition(layers[0], context, grads)
        base, factors = layers[0], context.rate_factors
        own = self.options(base, context)
        adjusted = cache(lambda x: own | self._changed(base, context, x) if x else own)
        scaled = cache(lambda x, factor: with_rates_scaled(base, adjusted(x), factor))
        options = {p: scaled(base.adjustments.get(p), factors.get(p)) for p in base.chosen}
        rates = {p: options[p].get("learning_rate") for p in base.chosen}
        if base.definition is FOREIGN:
            steps = self._foreign(base, context, grads)
        else:
            steps = self._rule(base, options, context, grads)
        for p in (p for p in base.chosen if rates[p] is None and p in factors):
            steps[p] = conformed(factors[p] * steps[p], steps[p], f"{base.scope}'s step")
        ran: dict[Parameter, Condition] = dict.fromkeys(steps, context.active)
        present = {p: context.present[p] for p in steps}
        steps = {p: zero_unless(present[p], x, context.tensors[p]) for p, x in steps.items()}
        self.close(base, ran, present)
        return Outcome(steps, dict(grads), rates, ran, present)

    def _changed(self, base: Layer, context: Context, adjustment: Adjustment) -> OptionValues:
        kinds = base.definition.kinds
        return {
            name: self._number(context, kinds[name], name, x) if kinds[name].numeric else x
            for name, x in adjustment.options.items()
            if name in kinds
        }

    def options(self, layer: Layer, context: Context) -> OptionValues:
        """The layer's options at this step. A numeric one is a number or a float64 scalar."""
        definition = layer.definition
        options = definition.complete(layer.options)
        for name, value in options.items():
            kind, where = definition.kinds[name], f"{definition.name}'s {name}"
            if name in layer.numbers:
                number = cache(partial(self._number, context, Numeric(), where))
                options[name] = [number(layer.numbers[name][p]) for p in layer.chosen]
            elif kind.numeric:
                options[name] = self._number(context, kind, where, value)
        if definition.needs_loss:
            if context.loss is None:
                raise TypeError(
                    f"{definition.name} needs the loss. Call it with the loss, "
                    "or pass loss= beside the gradients. For PyMC, use optrules.fit."
                )
            options["loss"] = context.loss
        return options | {
            name: Objective(self, layer, context.bounds) for name in definition.objectives
        }

    def per_parameter(
        self, values: object, params: list[Parameter], context: Context, what: str
    ) -> Tensors:
        if not isinstance(values, list | tuple) or len(values) != len(params):
            raise TypeError(f"{what}s must be a list of {len(params)}, one for each parameter.")
        tensors = {
            p: conformed(value, context.tensors[p], f"{what} for {p.label}")
            for p, value in zip(params, values, strict=True)
        }
        self.traced.parts += [(what, x) for x in tensors.values()]
        return tensors

    def given(self, value: Tensor, shape: Shape) -> Tensor:
        """Make a tensor that the user's graph computes from the batch an input of the step."""
        self.traced.from_batch.add(view := self._input(value, shape))
        return view

    def _input(self, value: Tensor, shape: Shape) -> Tensor:
        view = pt.specify_shape(value, shape) if shape else pt.as_tensor_variable(value)
        self.regions.setdefault(view, Region(value, shape, -len(self.regions) if shape else None))
        return as_given(view)

    def seen_as(self, variable: Tensor, layer: Layer, context: Context) -> Tensor | None:
        for p in self.arguments.params:
            if p.variable is variable:
                return context.tensors[p] if p in layer.chosen else None
        raise ValueError(f"{layer.scope} was given {variable}, which is not one of the parameters.")

    def finished(self, layer: Layer, context: Context, returned: object) -> Tensors:
        """The steps that a layer's function returned, checked."""
        steps = self.per_parameter(returned, layer.chosen, context, f"{layer.scope}'s step")
        self.traced.handovers.append(Handover(layer, [], [], list(steps.values())))
        if context.rows:
            slots = self.store.by_scope[layer.scope]
            self.rows.check([*steps.values(), *(slot.new for slot in slots)])
        return steps

    def together(
        self, layer: Layer, context: Context, grads: Tensors
    ) -> tuple[list[Tensor], list[Tensor], State, Tensor]:
        """The `params`, `grads`, `state` and `t` of a function that takes lists."""
        make = partial(State, self.store, layer.scope)
        states = {context.tensors[p]: make(p, context.storage(p)) for p in layer.chosen}
        state = make(others=dict[Tensor | str, State](states.items()))
        return list(states), [grads[p] for p in layer.chosen], state, context.t

    def _partition(self, layer: Layer, context: Context, grads: Tensors) -> Outcome:
        whole = Outcome({}, {}, {}, {}, {})
        for group in layer.groups:
            taken, t = self.clock(group.layers[-1])
            tensors, own = ({p: x[p] for p in group.trained} for x in (context.tensors, grads))
            inside = replace(context, tensors=tensors, taken=taken, t=t)
            outcome = self.steps(group.layers, inside, own)
            for name, values in vars(outcome).items():
                vars(whole)[name].update(values)
        self.close(layer, whole.stepped, whole.present)
        return whole

    def _rule(
        self,
        base: Layer,
        options: Mapping[Parameter, OptionValues],
        context: Context,
        grads: Tensors,
    ) -> Tensors:
        store, scope, function = self.store, base.scope, base.definition.function
        if base.definition.joint:
            require_whole(*context.tensors.values())
            joint = function(*self.together(base, context, grads), **_joined(base, options))
            return self.finished(base, context, joint)
        model, steps = State(store, scope, redeclares=True), []
        assigned: dict[Slot, Tensor] = {}
        model_wide, seen = list[Slot](), 0
        for p in base.chosen:
            t, blank = store.own_t[p], np.zeros(())
            if rows := context.rows.get(p):
                t, blank = self.rows.step_numbers(scope, p, rows)
                t = step_number(t)
            with_t = State(store, scope, p, Storage(rows), blank=blank)
            state = State(store, scope, p, context.storage(p), others={"model": model, t: with_t})
            steps.append(function(context.tensors[p], grads[p], state, t, **options[p]))
            # Each tensor starts from the model-wide slots' old values, so they move once.
            model_wide += [x for x in store.by_scope[scope][seen:] if x.param is None]
            seen = len(store.by_scope[scope])
            for slot in model_wide:
                if slot.new is not slot.old:
                    assigned[slot], slot.new = slot.new, slot.old
        if len(base.chosen) > 1 and self._draws_on(assigned.values(), context.tensors, grads):
            raise ValueError(
                f'{scope} sets state["model"] from a parameter or its gradient, so only the last '
                "one would count. Declare it joint=True, to get them all at once."
            )
        for slot, value in assigned.items():
            slot.new = value
        return self.finished(base, context, steps)

    def _draws_on(self, values: Iterable[Tensor], *sources: Tensors) -> bool:
        wanted = {x for each in sources for x in each.values()}
        return not wanted.isdisjoint(ancestors(values, blockers=wanted | self.regions.keys()))

    def _foreign(self, base: Layer, context: Context, grads: Tensors) -> Tensors:
        if tables := [p for p in base.chosen if p in context.rows]:
            raise TypeError(
                f"sparse_rows needs an optrules rule for {tables[0].label}, since another "
                "library's rule keeps state for the whole table."
            )
        with tracing_flags(on=False):
            updates = foreign_updates(base.rule, [grads[p] for p in base.chosen], base.chosen)
        steps = {
            p: conformed(updates.pop(p.variable, x), x, f"The update of {p.label}") - x
            for p, x in context.tensors.items()
        }
        for variable, value in updates.items():
            if context.active is not None and isinstance(variable, pt.TensorVariable):
                value = pt.switch(context.active, value, variable)
            self.traced.other_updates[variable] = value
        return steps

    def _number(self, context: Context, kind: Kind, where: str, value: Any) -> Any:
        if callable(value):
            value = value_of(value, context.taken, kind, where)
        elif isinstance(value, Variable):
            value = self._input(value, ()).astype("float64")
        if isinstance(value, Variable):
            self.traced.parts.append((where, value))
        return value


def _joined(base: Layer, options: Mapping[Parameter, OptionValues]) -> OptionValues:
    """The options of a joint rule, from those of each parameter."""
    joined = dict(options[base.chosen[0]])
    for name in joined.keys() - base.definition.objectives:
        values = [options[p][name] for p in base.chosen]
        if any(x is not values[0] for x in values):
            if name not in base.definition.by_parameter:
                what = "learning rate" if name == "learning_rate" else name
                raise ValueError(
                    f"{base.scope} takes one {what} for all parameters. Use partition, or "
                    "scale_update to scale the steps of some."
                )
            joined[name] = values
    return joined
