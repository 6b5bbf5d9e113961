"""Runs a stack of wrappers and a rule on symbolic tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import config
from pytensor.graph.basic import Variable

from optrules.core.arguments import Arguments, Parameter
from optrules.core.definition import SELECTORS, Configured
from optrules.core.foreign import foreign_updates
from optrules.core.kinds import Kind
from optrules.core.schedule import value_of
from optrules.core.selectors import select
from optrules.core.state import State, Store, conformed
from optrules.graph import Tensor
from optrules.graph.checks import with_shapes
from optrules.graph.precision import as_given, settle, wide_literals
from optrules.plan.lifting import Region

Tensors = dict[Parameter, Tensor]


@dataclass
class Step:
    """One step as a plain graph.

    `regions` holds the tensors that it starts from. `parts` names what each schedule, rule and
    wrapper made, with a part always after those that it draws on.
    """

    writes: list[tuple[Region, Tensor]]
    regions: dict[Tensor, Region]
    foreign_state: dict[Tensor, Tensor]
    parts: list[tuple[str, Tensor]]


def trace(layers: Sequence[Any], arguments: Arguments, store: Store) -> Step:
    """`layers` is the outermost wrapper first, and a rule or a foreign callable last."""
    run = _Trace(layers, arguments, store)
    # Recording where each of thousands of nodes was made would take longer than making them.
    with wide_literals(), config.change_flags(traceback__limit=0):
        steps = run.steps(0, run.read_inputs())
        writes = [(run.regions[x], settle(x + steps[p])) for p, x in run.tensors.items()]
    store.allocate()
    slots = store.slots.values()
    return Step(
        writes + [(slot.region, slot.new) for slot in slots],
        run.regions | {slot.old: slot.region for slot in slots},
        run.foreign_state,
        run.parts + [(slot.name, slot.new) for slot in reversed(slots)],
    )


class Inner:
    """The rule inside a wrapper."""

    def __init__(
        self, trace: "_Trace", depth: int, grads: Tensors, chosen: list[Parameter]
    ) -> None:
        self._trace, self._depth, self._grads, self._chosen = trace, depth, grads, chosen
        self._steps: Tensors | None = None

    def __call__(self, grads: Sequence[Tensor], when: Tensor | None = None) -> list[Tensor]:
        """Return the rule's steps for these gradients.

        On a call where the scalar `when` is false, the steps are zero, and the rule's state and
        the step count keep their bits.
        """
        trace, name = self._trace, self._trace.scopes[self._depth - 1]
        if self._steps is not None:
            raise ValueError(f"{name} must call inner only once.")
        grads_now = self._grads | trace.per_parameter(grads, self._chosen, f"{name}'s gradient")
        if when is None:
            self._steps = trace.steps(self._depth, grads_now)
        else:
            self._steps = trace.steps_when(when, self._depth, grads_now)
        return [self._steps[p] for p in self._chosen]

    @property
    def learning_rate(self) -> Any:
        """The innermost rule's learning rate at this step."""
        base = self._trace.layers[-1]
        if not isinstance(base, Configured) or "learning_rate" not in base._options:
            name = self._trace.scopes[self._depth - 1]
            raise TypeError(f"{name} needs an optrules rule that has a learning_rate.")
        return self._trace.options(base)["learning_rate"]


class _Trace:
    def __init__(self, layers: Sequence[Any], arguments: Arguments, store: Store) -> None:
        self.layers, self.arguments, self.store = layers, arguments, store
        names = [x._definition.name if isinstance(x, Configured) else "rule" for x in layers]
        # Counted from the inside, so that adding a wrapper renames no state.
        self.scopes = [
            name + (f"_{names[i:].count(name)}" if name in names[i + 1 :] else "")
            for i, name in enumerate(names)
        ]
        self.clock = self.store.add(f"{self.scopes[-1]}.t", None, np.array(0, "int64"))
        self.regions: dict[Tensor, Region] = {}
        self.tensors: Tensors = {}  # What rules see in place of each shared variable.
        self.foreign_state: dict[Tensor, Tensor] = {}
        self.parts: list[tuple[str, Tensor]] = []
        self.users_flags = {"floatX": config.floatX, "cast_policy": config.cast_policy}

    def read_inputs(self) -> Tensors:
        """Give the inputs static shapes, and return the gradients."""
        params, grads = self.arguments.params, self.arguments.grads
        regions = [Region(p.variable, p.shape, p.position, f"Parameter {p.label}") for p in params]
        regions += [
            Region(g, p.shape, p.position, f"The gradient of {p.label}")
            for p, g in zip(params, grads, strict=True)
        ]
        regions.append(self.clock.region)
        views = with_shapes([(region.variable, region.shape, region.label) for region in regions])
        *views, self.taken = map(self._input, views, regions)
        self.t = self.taken + 1
        self.tensors = dict(zip(params, views, strict=False))
        for p, view in self.tensors.items():
            view.name = p.label
        return self.per_parameter(views[len(params) :], params, "The gradient")

    def steps(self, depth: int, grads: Tensors) -> Tensors:
        """The steps of `layers[depth]` and all that it wraps."""
        layer = self.layers[depth]
        if depth < len(self.layers) - 1:
            return self._wrapper_steps(layer, depth, grads)
        self.clock.assign(self.t)
        if not isinstance(layer, Configured):
            return self._foreign_steps(layer, grads)
        function, scope = layer._definition.function, self.scopes[depth]
        options = self.options(layer)
        steps = [
            function(x, grads[p], State(self.store, scope, p, {}), self.t, **options)
            for p, x in self.tensors.items()
        ]
        return self.per_parameter(steps, list(self.tensors), f"{scope}'s step")

    def steps_when(self, when: Tensor, depth: int, grads: Tensors) -> Tensors:
        if getattr(when, "ndim", None) != 0:
            raise TypeError(f"when must be a symbolic scalar, not {when!r}.")
        before = {slot: slot.new for slot in self.store.slots.values()}
        steps = self.steps(depth, grads)
        for slot in self.store.slots.values():
            if slot.new is not (unchanged := before.get(slot, slot.old)):
                slot.assign(pt.switch(when, slot.new, unchanged))
        for variable, value in self.foreign_state.items():
            if isinstance(variable, pt.TensorVariable):
                self.foreign_state[variable] = pt.switch(when, value, variable)
        return {
            p: settle(pt.switch(when, steps[p], pt.zeros_like(x))) for p, x in self.tensors.items()
        }

    def options(self, layer: Configured) -> dict[str, Any]:
        """The layer's options at this step. A numeric one is a number or a float64 scalar."""
        definition = layer._definition
        options = dict(definition.complete(layer._options))
        for name, value in options.items():
            kind = definition.kinds[name]
            if kind.numeric:
                options[name] = self._number(value, kind, f"{definition.name}'s {name}")
        if definition.needs_loss:
            if self.arguments.loss is None:
                raise TypeError(
                    f"{definition.name} needs the loss. Call it with the loss, "
                    "or pass loss= beside the gradients."
                )
            options["loss"] = self._scalar(self.arguments.loss)
        return options

    def per_parameter(self, values: Any, params: list[Parameter], what: str) -> Tensors:
        if not isinstance(values, list | tuple) or len(values) != len(params):
            raise TypeError(f"{what}s must be a list of {len(params)}, one for each parameter.")
        tensors = {
            p: conformed(value, self.tensors[p], f"{what} for {p.label}")
            for p, value in zip(params, values, strict=True)
        }
        self.parts += [(what, x) for x in tensors.values()]
        return tensors

    def _wrapper_steps(self, layer: Configured, depth: int, grads: Tensors) -> Tensors:
        options, scope = self.options(layer), self.scopes[depth]
        chosen = select(scope, self.arguments.params, *(options.get(x) for x in SELECTORS))
        params = {self.tensors[p]: p for p in chosen}
        inner, state = Inner(self, depth + 1, grads, chosen), State(self.store, scope, None, params)
        steps = layer._definition.function(
            inner, list(params), [grads[p] for p in chosen], state, self.t, **options
        )
        if inner._steps is None:
            raise ValueError(
                f"{scope} must call inner(grads) to get the steps of the rule it wraps."
            )
        return inner._steps | self.per_parameter(steps, chosen, f"{scope}'s step")

    def _foreign_steps(self, rule: Any, grads: Tensors) -> Tensors:
        with config.change_flags(**self.users_flags):
            updates = foreign_updates(rule, list(grads.values()), list(grads))
        steps = {
            p: conformed(updates.pop(p.variable, x), x, f"The update of {p.label}") - x
            for p, x in self.tensors.items()
        }
        self.foreign_state.update(updates)
        return steps

    def _number(self, value: Any, kind: Kind, where: str) -> Any:
        if callable(value):
            value = value_of(value, self.taken, kind, where)
        elif isinstance(value, Variable):
            value = self._scalar(value)
        if isinstance(value, Variable):
            self.parts.append((where, value))
        return value

    def _scalar(self, value: Tensor) -> Tensor:
        return self._input(pt.as_tensor_variable(value), Region(value, ())).astype("float64")

    def _input(self, value: Tensor, region: Region) -> Tensor:
        self.regions.setdefault(value, region)
        return as_given(value)
