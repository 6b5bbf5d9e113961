"""Traces two tensors of each kind, and copies that work for the rest of a large model."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optrules.defining.definition import FOREIGN
from optrules.graph import Tensor
from optrules.plan.copies import can_widen, widened
from optrules.plan.dataflow import Buffer, Dataflow, Place
from optrules.plan.lifting import Calls, lift
from optrules.stacks.parameters import Arguments, Parameter
from optrules.stacks.stack import Layer, Stack
from optrules.state.store import Store
from optrules.tracing.tracer import Traced, trace


class Sampled(NamedTuple):
    """A whole step as one dataflow, with the variable for each of its buffers."""

    flow: Dataflow
    variables: list[Tensor]
    store: Store


class _NameWatch(Tensor):
    """Notes whether a rule reads `p.name`. If it does, no tensor can stand for another."""

    name_was_read = False

    @property
    def name(self) -> str:
        self.name_was_read = True
        return self._name

    @name.setter
    def name(self, value: str) -> None:
        self._name = value


def sampled(
    stack: Stack,
    arguments: Arguments,
    alignment: int,
    calls: Calls,
    tracer: Callable[[Stack, Arguments, Store, type[Tensor]], Traced] = trace,
) -> Sampled | None:
    """None if that would save little, or if the tensors might not all be treated alike."""
    fewest, by_shape = (_kinds(stack, arguments, any_shape) for any_shape in (True, False))
    attempts = [fewest, by_shape] if len(fewest) < len(by_shape) else [by_shape]
    found = (_widened(stack, arguments, alignment, calls, tracer, kinds) for kinds in attempts)
    return next(filter(None, found), None)


def _widened(
    stack: Stack,
    arguments: Arguments,
    alignment: int,
    calls: Calls,
    tracer: Callable[[Stack, Arguments, Store, type[Tensor]], Traced],
    kinds: list[list[Parameter]],
) -> Sampled | None:
    models = {p for kind in kinds for p in kind[:2]}
    if not kinds or 2 * len(models) > len(stack.trained):
        return None
    store = Store(alignment)
    traced = tracer(_only(stack, models), arguments, store, _NameWatch)
    flow, variables = lift(traced.writes, traced.regions, calls)
    inputs = {region.variable for region in traced.regions.values()}
    reads_names = any(getattr(x, "name_was_read", False) for x in traced.regions)
    if reads_names or traced.passes or any(x.owner and x not in inputs for x in variables):
        return None
    twins = {kind[1].position: kind[0].position for kind in kinds if len(kind) > 2}
    if not can_widen(flow, twins, {p.position for p in models}):
        return None
    varied = {p.position: p.shape for x in kinds if len({p.shape for p in x}) > 1 for p in x}
    if any(x.owner in varied and x.shape not in ((), varied[x.owner]) for x in flow.nodes):
        return None

    copies = {kind[0]: kind[:1] for kind in kinds} | {x[1]: x[1:] for x in kinds if len(x) > 1}
    mover = _Mover(flow, variables, arguments, store, copies)
    owners = {p.position: [x.position for x in each] for p, each in copies.items()}
    flow = widened(flow, owners, mover.moved, mover.buffers, varied)
    return Sampled(flow, list(mover.numbers), store)


def _kinds(stack: Stack, arguments: Arguments, any_shape: bool) -> list[list[Parameter]]:
    layers, grads = stack.all_layers, arguments.grads
    tensors = [x for p in stack.trained for x in (p.variable, grads[p.position])]
    if not all(map(_is_alike, layers)) or len(set(tensors)) < len(tensors):
        return []
    members = [set(layer.chosen) for layer in layers]
    numbers: list[Mapping[Parameter, Hashable]] = [
        x for layer in layers for x in layer.numbers.values()
    ]
    numbers += [layer.adjustments for layer in layers if layer.adjustments]
    kinds: dict[Hashable, list[Parameter]] = defaultdict(list)
    any_shape = any_shape and all(x.definition.any_shape or x.groups for x in layers)
    for p in stack.trained:
        treatment = p.sharded_axis, *(p in x for x in members), *(x.get(p) for x in numbers)
        form = len(p.shape) if any_shape and math.prod(p.shape) > 1 else p.shape
        kinds[form, p.variable.dtype, grads[p.position].dtype, treatment].append(p)
    return list(kinds.values())


def _is_alike(layer: Layer) -> bool:
    if (definition := layer.definition) is FOREIGN or definition.needs_objective:
        return False
    return definition.alike or (definition.role != "wrapper" and not definition.joint)


def _only(stack: Stack, params: set[Parameter]) -> Stack:
    def narrowed(layer: Layer) -> Layer:
        chosen = [p for p in layer.chosen if p in params]
        return replace(layer, chosen=chosen, groups=[_only(x, params) for x in layer.groups])

    return Stack(list(map(narrowed, stack.layers)))


class _Mover:
    """Finds each parameter's own tensor, gradient and state, from those of its model."""

    def __init__(
        self,
        flow: Dataflow,
        variables: list[Tensor],
        arguments: Arguments,
        store: Store,
        copies: dict[Parameter, list[Parameter]],
    ) -> None:
        self._variables, self._arguments = variables, arguments
        self._models = {p.position: model for model, each in copies.items() for p in each}
        self._offsets = store.widen(copies)
        self.numbers = {x: i for i, x in enumerate(variables)}
        self.buffers = [
            b._replace(shape=x.get_value(borrow=True).shape) if x in self._offsets else b
            for x, b in zip(variables, flow.buffers, strict=True)
        ]

    def moved(self, place: Place, owner: int) -> Place:
        variable, model = self._variables[place.buffer], self._models[owner]
        p = self._arguments.params[owner]
        shape = p.shape if place.shape == model.shape != () else place.shape
        if variable is self._arguments.present:
            return place._replace(offset=owner)
        if variable in self._offsets:
            offset = self._offsets[variable][owner] * np.dtype(place.dtype).itemsize
            return Place(place.buffer, offset, place.dtype, shape)
        if variable is model.variable:
            own, label = p.variable, f"Parameter {p.label}"
        else:
            own, label = self._arguments.grads[owner], f"The gradient of {p.label}"
        if own not in self.numbers:
            self.numbers[own] = len(self.buffers)
            self.buffers.append(Buffer(place.dtype, p.shape, label))
        return Place(self.numbers[own], 0, place.dtype, shape)
