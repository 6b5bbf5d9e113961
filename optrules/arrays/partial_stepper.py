"""Runs only one tensor's part of a step, for a rule in which the tensors never meet."""

from copy import copy
from dataclasses import replace

from optrules.arrays.devices import backend_for
from optrules.arrays.stepper import Stepper
from optrules.calling.rules import Rule
from optrules.plan.variants import only_writing


class PartialStepper:
    """The part of `whole` for the parameter at `place`, or with None for the whole model's state.

    Every part reads that state as it was before the step, so the model's own part must run last.
    """

    def __init__(self, rule: Rule[...], whole: Stepper, place: int | None, array: object) -> None:
        p, step = whole.params[place or 0], whole.step
        owner = None if place is None else p.position
        flow, buffers = only_writing(step.flow, [x for x in step.flow.writes if x.owner == owner])
        numbers = {old: new for new, old in enumerate(buffers)}
        indices = {x: numbers[old] for x, old in step.indices.items() if old in numbers}
        store = copy(step.store)
        store.counts = {x: slot for x, slot in store.counts.items() if x.position == owner}
        store.slots = {key: x for key, x in store.slots.items() if x.param in (None, *store.counts)}
        part = replace(step, flow=flow, indices=indices, store=store)
        self._stepper = Stepper(rule, part, [p], [array], backend_for([p], [array]))
        self._whole = whole
        self._stepper.layouts.update(
            {(numbers[old], at): x for (old, at), x in whole.layouts.items() if old in numbers}
        )
        state = {cell.region.variable for cell in store.cells}
        others = {new for x, new in indices.items() if x not in state}
        self._own = [new for new in numbers.values() if new not in others]
        self._shared = [buffers[new] for new in self._own]

    def run(self, array: object, grad: object) -> None:
        self._stepper.addresses[self._own] = self._whole.addresses[self._shared]
        self._stepper.run([array], [grad], None, None, {}, even_if_absent=True)
