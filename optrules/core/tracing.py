"""Runs a stack of wrappers and a rule on symbolic tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from optrules.core.arguments import Arguments, Parameter
from optrules.core.definition import Configured
from optrules.core.divergence import Handed
from optrules.core.exchange import Exchange
from optrules.core.foreign import foreign_updates
from optrules.core.inner import (
    Condition,
    Outcome,
    Setting,
    Tensors,
    both,
    either,
    run_wrapper,
    with_rates_scaled,
    zero_unless,
)
from optrules.core.kinds import Kind, Numeric
from optrules.core.named import stop_watching, watch_name
from optrules.core.objective import Objective
from optrules.core.row_mixing import NeedsWholeTable, RowMixing, require_whole
from optrules.core.rows import Lookup, Rows, lookups_behind, other_rows
from optrules.core.schedule import value_of
from optrules.core.stack import Adjustment, Layer, Stack
from optrules.core.state import Slot, State, Storage, Store, conformed
from optrules.graph import Shape, Tensor
from optrules.graph.checks import shape_checks
from optrules.graph.precision import as_given, operands, settle, wide_literals
from optrules.graph.step_number import step_number
from optrules.graph.tracing_flags import tracing_flags
from optrules.plan.lifting import Region


@dataclass
class Traced:
    """One step as a plain graph. It does not write frozen parameters.

    `regions` holds the tensors that it starts from. `parts` names what each schedule, rule and
    wrapper made, with a part always after those that it draws on.
    """

    writes: list[tuple[Region, Tensor]]
    regions: dict[Tensor, Region]
    foreign_state: dict[Tensor, Tensor]
    parts: list[tuple[str, Tensor]]
    exchanges: list[Exchange]
    handed: list[Handed]
    from_batch: set[Tensor]
    reads_names: bool


def trace(stack: Stack, arguments: Arguments, store: Store) -> Traced:
    run = _Trace(arguments, store)
    with wide_literals():
        tensors, grads = run.read_inputs(stack.trained)
        loss = None if arguments.loss is None else run.given(arguments.loss, ()).astype("float64")
        clock, factors = run.clock(stack.layers[-1]), dict[Parameter, Any]()
        for base in (leaf.layers[-1] for leaf in stack.leaves):
            factors |= {p: x.rate_factor for p, x in base.adjustments.items()}
            for p in base.chosen:
                store.count_steps(base.scope, p)
        setting = Setting(tensors, {p: run.presence(p) for p in tensors}, *clock, loss, factors)
        steps = run.steps(stack.layers, setting, grads).steps
        writes = [(run.regions[x], settle(x + steps[p])) for p, x in tensors.items()]
    names_read = [stop_watching(x) for x in tensors.values()]
    store.allocate()
    slots = store.slots.values()
    return Traced(
        writes + [(slot.region, slot.new) for slot in slots],
        run.regions | {slot.old: slot.region for slot in slots},
        run.foreign_state,
        run.parts + [(slot.name, slot.new) for slot in reversed(slots)],
        run.exchanges,
        run.handed,
        run.from_batch,
        any(names_read),
    )


class _Trace:
    def __init__(self, arguments: Arguments, store: Store) -> None:
        self.arguments, self.store = arguments, store
        self.regions: dict[Tensor, Region] = {}
        self.foreign_state: dict[Tensor, Tensor] = {}
        self.parts: list[tuple[str, Tensor]] = []
        self.exchanges: list[Exchange] = []
        self.handed: list[Handed] = []
        self.from_batch: set[Tensor] = set()
        self.row_mixing = RowMixing()

    def read_inputs(self, trained: list[Parameter]) -> tuple[Tensors, Tensors]:
        """The parameters and the gradients, with static shapes."""
        given = dict(zip(self.arguments.params, self.arguments.grads, strict=True))
        regions = [Region(p.variable, p.shape, p.position, f"Parameter {p.label}") for p in trained]
        regions += [
            Region(given[p], p.shape, p.position, f"The gradient of {p.label}") for p in trained
        ]
        self.store.checked = shape_checks([(x.variable, x.shape, x.label) for x in regions])
        views = [as_given(self.store.checked(x.variable, x.shape)) for x in regions]
        self.regions.update(zip(views, regions, strict=True))
        self.from_batch.update(views[len(trained) :])
        for p, view in zip(trained, views, strict=False):
            watch_name(view, p.label)
        grads = {
            p: g.astype(p.variable.dtype)
            for p, g in zip(trained, views[len(trained) :], strict=True)
        }
        return dict(zip(trained, views, strict=False)), grads

    def presence(self, p: Parameter) -> Condition:
        if (flags := self.arguments.present) is None:
            return None
        view = as_given(flags[p.position])
        shape = (len(self.arguments.params),)
        self.regions[view] = Region(flags, (), p.position, "the presence", p.position, shape)
        return view

    def clock(self, base: Layer) -> tuple[Slot, Tensor]:
        """The count of steps taken, and this step's number."""
        slot = self.store.add(f"{base.scope}.t", None, np.array(0, "int64"))
        slot.assign(slot.old + 1)
        return slot, step_number(slot.new)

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
                slot.close(anything)
            else:
                slot.close(condition(slot.param), self.store.own_t[slot.param])

    def steps(self, layers: Sequence[Layer], setting: Setting, grads: Tensors) -> Outcome:
        """Run the first of the layers, and through it the rest."""
        try:
            if len(layers) > 1:
                return run_wrapper(self, layers, setting, grads)
            return self._innermost(layers, setting, grads)
        except NeedsWholeTable as error:
            raise ValueError(
                f"{layers[0].scope} needs the whole of {error} at every call, but inside "
                "sparse_rows it would get only some rows. Keep it from the table with "
                "exclude= or partition."
            ) from None

    def _innermost(self, layers: Sequence[Layer], setting: Setting, grads: Tensors) -> Outcome:
        if layers[0].groups:
            return self._partition(layers[0], setting, grads)
        base, factors = layers[0], setting.rate_factors
        rates: dict[Parameter, Any] = dict.fromkeys(base.chosen)
        if isinstance(base.rule, Configured):
            adjusted = cache(lambda adjustment: self.options(base, setting, adjustment))
            scaled = cache(lambda x, factor: with_rates_scaled(base, adjusted(x), factor))
            options = {p: scaled(base.adjustments.get(p), factors.get(p)) for p in base.chosen}
            rates = {p: options[p].get("learning_rate") for p in base.chosen}
            steps = self._rule(base, options, setting, grads)
        else:
            steps = self._foreign(base, setting, grads)
        for p in (p for p in base.chosen if rates[p] is None and p in factors):
            steps[p] = conformed(factors[p] * steps[p], steps[p], f"{base.scope}'s step")
        ran, present = dict.fromkeys(steps, setting.active), {p: setting.present[p] for p in steps}
        steps = {p: zero_unless(present[p], x, setting.tensors[p]) for p, x in steps.items()}
        self.close(base, ran, present)
        return Outcome(steps, dict(grads), rates, ran, present)

    def steps_when(
        self, when: Condition, layers: Sequence[Layer], setting: Setting, grads: Tensors
    ) -> Outcome:
        outcome = self.steps(layers, setting, grads)
        steps = {p: zero_unless(when, outcome.steps[p], x) for p, x in setting.tensors.items()}
        return replace(outcome, steps=steps)

    def steps_of_rows(
        self,
        scope: str,
        indices: Tensors,
        run: Callable[..., Outcome],
        layers: Sequence[Layer],
        setting: Setting,
        grads: Tensors,
    ) -> Outcome:
        """Call `run` with only the indexed rows of these parameters and of their state."""
        rows = {p: Rows(as_given(x), p.shape[0]) for p, x in indices.items()}
        tensors, grads = dict(setting.tensors), dict(grads)
        for p, chosen in rows.items():
            tensors[p] = chosen.padded(chosen.of(tensors[p]))
            tensors[p].name = p.label
            self.parts.append((f"{scope}'s lookup of rows", tensors[p]))
            if (lookups := self._lookups(grads[p])) is None:
                grads[p] = chosen.padded(chosen.of(grads[p]))
            else:
                grads[p] = chosen.gradient(lookups, tensors[p])
            self.row_mixing.note(tensors[p], p.label)
            self.row_mixing.note(grads[p], p.label, absent=0)
        inside = replace(setting, tensors=tensors, rows={**setting.rows, **rows})
        outcome = run(layers, inside, grads)
        for p, chosen in rows.items():
            table = setting.tensors[p]
            outcome.steps[p] = chosen.into(table, tensors[p] + outcome.steps[p]) - table
            outcome.gradients[p] = chosen.into(pt.zeros_like(table), outcome.gradients[p])
        return outcome

    def other_rows(self, p: Parameter, indices: Sequence[Tensor]) -> list[Tensor]:
        grad = self.arguments.grads[p.position]
        if lookups_behind(grad) is None:
            grad = self.store.checked(grad, p.shape)
        return other_rows(grad, p.shape[0], indices)

    def options(
        self, layer: Layer, setting: Setting, adjustment: Adjustment | None = None
    ) -> dict[str, Any]:
        """The layer's options at this step. A numeric one is a number or a float64 scalar."""
        definition = layer.rule._definition
        options = dict(definition.complete(layer.rule._options))
        if adjustment:
            options |= {name: x for name, x in adjustment.options.items() if name in options}
        for name, value in options.items():
            kind, where = definition.kinds[name], f"{definition.name}'s {name}"
            if name in layer.numbers:
                number = cache(partial(self._number, setting, Numeric(), where))
                options[name] = [number(layer.numbers[name][p]) for p in layer.chosen]
            elif kind.numeric:
                options[name] = self._number(setting, kind, where, value)
        if definition.needs_loss:
            if setting.loss is None:
                raise TypeError(
                    f"{definition.name} needs the loss. Call it with the loss, "
                    "or pass loss= beside the gradients. For PyMC, use optrules.fit."
                )
            options["loss"] = setting.loss
        return options | {
            name: Objective(self, layer, setting.bounds) for name in definition.objectives
        }

    def per_parameter(
        self, values: Any, params: list[Parameter], setting: Setting, what: str
    ) -> Tensors:
        if not isinstance(values, list | tuple) or len(values) != len(params):
            raise TypeError(f"{what}s must be a list of {len(params)}, one for each parameter.")
        tensors = {
            p: conformed(value, setting.tensors[p], f"{what} for {p.label}")
            for p, value in zip(params, values, strict=True)
        }
        self.parts += [(what, x) for x in tensors.values()]
        return tensors

    def given(self, value: Tensor, shape: Shape) -> Tensor:
        """Make a tensor that the user's graph computes from the batch an input of the step."""
        self.from_batch.add(view := self._input(value, shape))
        return view

    def _input(self, value: Tensor, shape: Shape) -> Tensor:
        view = pt.specify_shape(value, shape) if shape else pt.as_tensor_variable(value)
        self.regions.setdefault(view, Region(value, shape, -len(self.regions) if shape else None))
        return as_given(view)

    def seen_as(self, variable: Tensor, layer: Layer, setting: Setting) -> Tensor | None:
        for p in self.arguments.params:
            if p.variable is variable:
                return setting.tensors[p] if p in layer.chosen else None
        raise ValueError(f"{layer.scope} was given {variable}, which is not one of the parameters.")

    def finished(self, layer: Layer, setting: Setting, steps: Any) -> Tensors:
        """The steps that a layer's function returned, checked."""
        steps = self.per_parameter(steps, layer.chosen, setting, f"{layer.scope}'s step")
        self.handed.append(Handed(layer, [], [], list(steps.values())))
        if setting.rows:
            slots = self.store.by_scope[layer.scope]
            self.check_rows(setting, [*steps.values(), *(slot.new for slot in slots)])
        return steps

    def check_rows(self, setting: Setting, values: list[Tensor]) -> None:
        if setting.rows:
            for slot in self.store.slots.values():
                if slot.param and None in slot.old.type.shape:
                    self.row_mixing.note(slot.old, slot.param.label)
            self.row_mixing.check(values)

    def together(self, layer: Layer, setting: Setting, grads: Tensors) -> tuple[Any, ...]:
        """The `params`, `grads`, `state` and `t` of a function that takes lists."""
        make = partial(State, self.store, layer.scope)
        states = {setting.tensors[p]: make(p, setting.storage(p)) for p in layer.chosen}
        state = make(others=states)
        return list(states), [grads[p] for p in layer.chosen], state, setting.t

    def _partition(self, layer: Layer, setting: Setting, grads: Tensors) -> Outcome:
        whole = Outcome({}, {}, {}, {}, {})
        for group in layer.groups:
            clock, t = self.clock(group.layers[-1])
            tensors, own = ({p: x[p] for p in group.trained} for x in (setting.tensors, grads))
            inside = replace(setting, tensors=tensors, clock=clock, t=t)
            outcome = self.steps(group.layers, inside, own)
            for name, values in vars(outcome).items():
                vars(whole)[name].update(values)
        self.close(layer, whole.stepped, whole.present)
        return whole

    def _rule(self, base: Layer, options: Any, setting: Setting, grads: Tensors) -> Tensors:
        store, scope, function = self.store, base.scope, base.rule._definition.function
        if base.rule._definition.joint:
            require_whole(*setting.tensors.values())
            if len({id(x) for x in options.values()}) > 1:
                raise ValueError(
                    f"{scope} takes one learning rate for all parameters. Use scale_update to "
                    "scale the steps of some."
                )
            joint = function(*self.together(base, setting, grads), **options[base.chosen[0]])
            return self.finished(base, setting, joint)
        model, steps = State(store, scope, redeclares=True), []
        assigned: dict[Slot, Tensor] = {}
        model_wide, seen = list[Slot](), 0
        for p in base.chosen:
            t, exact = store.own_t[p], Storage(setting.rows.get(p))
            shape: Shape = ()
            if p in setting.rows:
                shape = (p.shape[0], *[1] * (len(p.shape) - 1))
                counts = store.add(f"{scope}.row_t", p, np.broadcast_to(np.int64(0), shape), exact)
                counts.assign(t := step_number(counts.old + 1))
            with_t = State(store, scope, p, exact, blank=np.broadcast_to(0.0, shape))
            state = State(store, scope, p, setting.storage(p), others={"model": model, t: with_t})
            steps.append(function(setting.tensors[p], grads[p], state, t, **options[p]))
            # Each tensor starts from the model-wide slots' old values, so they move once.
            model_wide += [x for x in store.by_scope[scope][seen:] if x.param is None]
            seen = len(store.by_scope[scope])
            for slot in model_wide:
                if slot.new is not slot.old:
                    assigned[slot], slot.new = slot.new, slot.old
        if len(base.chosen) > 1 and self._draws_on(assigned.values(), setting.tensors, grads):
            raise ValueError(
                f'{scope} sets state["model"] from a parameter or its gradient, so only the last '
                "one would count. Declare it joint=True, to get them all at once."
            )
        for slot, value in assigned.items():
            slot.new = value
        return self.finished(base, setting, steps)

    def _draws_on(self, values: Iterable[Tensor], *sources: Tensors) -> bool:
        wanted = {x for each in sources for x in each.values()}
        return not wanted.isdisjoint(ancestors(values, blockers=wanted | self.regions.keys()))

    def _foreign(self, base: Layer, setting: Setting, grads: Tensors) -> Tensors:
        if tables := [p for p in base.chosen if p in setting.rows]:
            raise TypeError(
                f"sparse_rows needs an optrules rule for {tables[0].label}, since another "
                "library's rule keeps state for the whole table."
            )
        with tracing_flags(on=False):
            updates = foreign_updates(base.rule, [grads[p] for p in base.chosen], base.chosen)
        steps = {
            p: conformed(updates.pop(p.variable, x), x, f"The update of {p.label}") - x
            for p, x in setting.tensors.items()
        }
        for variable, value in updates.items():
            if setting.active is not None and isinstance(variable, pt.TensorVariable):
                value = pt.switch(setting.active, value, variable)
            self.foreign_state[variable] = value
        return steps

    def _lookups(self, grad: Tensor) -> list[Lookup] | None:
        """None unless this is still the gradient that the user gave."""
        (grad,) = operands(grad, ps.Cast) or [grad]
        return lookups_behind(self.regions[grad].variable) if grad in self.regions else None

    def _number(self, setting: Setting, kind: Kind, where: str, value: Any) -> Any:
        if callable(value):
            value = value_of(value, setting.clock.stored, kind, where)
        elif isinstance(value, Variable):
            value = self._input(value, ()).astype("float64")
        if isinstance(value, Variable):
            self.parts.append((where, value))
        return value
