"""Runs a step's kernels on arrays that may change from one call to the next."""

import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant

from optrules.arrays.array_step import ArrayStep
from optrules.arrays.backend import Backend, Run
from optrules.arrays.host_inputs import HostInputs
from optrules.arrays.operands import Arrangement, Operands
from optrules.arrays.views import View, is_on_device, torch_tensor, view_of
from optrules.calling.rules import Rule
from optrules.graph import Tensor
from optrules.plan.loops import Layouts
from optrules.stacks.parameters import Parameter


class Stepper:
    """It is given the arrays of `params`, which include all that the step trains.

    Whoever holds the state puts its buffers in `addresses` and `layouts`.
    """

    def __init__(
        self,
        rule: Rule[...],
        step: ArrayStep,
        params: list[Parameter],
        arrays: list[Any],
        backend: Backend,
    ) -> None:
        self.step, self.params, self.backend, self._name = step, params, backend, repr(rule)
        known = {step.arguments.present, *step.losses.values()}
        for x in step.host_inputs:
            if not isinstance(x, SharedVariable) and x not in known:
                raise TypeError(
                    f"{self._name} depends on the symbolic input {x}, which has no value here. "
                    "Use a number, a shared variable or a schedule."
                )
        self._arrangement: Arrangement | None = None
        self.operands = Operands(params, arrays, backend)
        self.addresses = np.ones(len(step.flow.buffers), "int64")
        self.layouts: dict[tuple[int, int], tuple[int, ...]] = {}
        # Which of the parameters and gradients the rule reads, and as which buffers.
        tensors = [p.variable for p in params] + [step.arguments.grads[p.position] for p in params]
        read = {i: step.indices[x] for i, x in enumerate(tensors) if x in step.indices}
        self._sources, self._targets = np.array(list(read.items()), "int64").reshape(-1, 2).T
        self._program = lru_cache(4)(partial(_program, backend, step, read, self.layouts))
        self._positions = np.array([p.position for p in params])
        self._all_present = np.ones(len(step.arguments.params), bool)
        trained = set(step.stack.trained)
        self._in_autograd = [
            i
            for i, x in enumerate(arrays)
            if isinstance(x, torch_tensor()) and params[i] in trained
        ]
        with backend.memory.current():
            self._followed = HostInputs(backend, step)
            self._constants = {
                x: backend.memory.allocate(x.data.nbytes)
                for x in step.indices
                if isinstance(x, Constant)
            }
            for x, block in self._constants.items():
                backend.memory.upload(block.address, x.data)
                self.addresses[step.indices[x]] = block.address
        for x, address in self._followed.addresses.items():
            self.addresses[step.indices[x]] = address

    def compile(self) -> None:
        with self.backend.memory.current():
            self._run = self._program(self.operands.arrangement)
        self._arrangement = self.operands.arrangement

    def run(
        self,
        arrays: list[Any],
        grads: list[object],
        loss: object,
        stream: int | None,
        given: Mapping[Tensor, float],
        even_if_absent: bool = False,
    ) -> None:
        """A gradient may be None. `given` has values for some of the rule's shared variables."""
        backend, operands, step = self.backend, self.operands, self.step
        backend.check(wait=False)
        grads, missing = self._readable(grads)
        if len(missing) == len(grads) and not even_if_absent:
            return
        present = self._all_present
        if missing:
            present = present.copy()
            present[self._positions[missing]] = False
        values: dict[Tensor, float | np.ndarray] = dict.fromkeys(step.losses.values(), 0.0)
        values.update(given)
        addresses, streams, held = self.addresses.copy(), {stream}, []
        if step.losses["host"] in step.indices:
            if isinstance(found := self._loss(loss), View):
                addresses[step.indices[step.losses[found.dtype]]] = found.address
                streams.add(found.stream)
                held += [loss] * found.unordered
            else:
                values[step.losses["host"]] = found
        if step.arguments.present is not None:
            values[step.arguments.present] = present
        data = self._followed.data(values)
        grads = operands.find(arrays, grads, missing)
        addresses[self._targets] = operands.addresses[self._sources]
        if operands.arrangement is not self._arrangement:
            self.compile()
        moved = self._in_autograd
        if missing and not step.store.moves_absent:
            moved = [i for i in moved if grads[i] is not None]
        tell_autograd(arrays if len(moved) == len(arrays) else [arrays[i] for i in moved])
        with backend.memory.current(streams | operands.streams):
            self._run(addresses, data)
            backend.memory.hold(held + [grads[i] for i in operands.unordered])

    def _readable(self, grads: list[Any]) -> tuple[list[object], list[int]]:
        """The gradients as arrays, and the positions of those that are None."""
        kinds, backend = set(map(type, grads)), self.backend
        missing = [i for i, g in enumerate(grads) if g is None] if type(None) in kinds else []
        if not all(map(backend.takes, kinds - {type(None)})):
            pairs = zip(grads, self.params, strict=True)
            grads = [g if g is None else backend.ready(g, p.variable.dtype) for g, p in pairs]
        return grads, missing

    def _loss(self, loss: Any) -> View | float:
        if isinstance(loss, torch_tensor()):
            loss = loss.detach().resolve_neg()
        if not is_on_device(loss):
            loss = loss.double() if isinstance(loss, torch_tensor()) else loss
            if np.shape(loss) != () or np.asarray(loss).dtype.kind not in "iuf":
                raise TypeError(
                    f"{self._name} needs loss=, as a number or a scalar array, not {loss!r}."
                )
            return float(loss)
        view = view_of(self.backend.ready(loss, "float64"), "The loss")
        if set(view.shape) - {1} or view.dtype not in self.step.losses:
            raise TypeError(
                f"The loss must be one float32 or float64, not {view.dtype} of shape {view.shape}."
            )
        self.backend.require_here(view)
        return view


def _program(
    backend: Backend, step: ArrayStep, read: dict[int, int], of_state: Layouts, how: Arrangement
) -> Run:
    layouts = {**of_state, **{(read[i], 0): x for i, x in how.layouts if i in read}}
    flow = step.variant({read[i]: x for i, x in how.formats if i in read})
    return backend.program(flow, layouts)


def tell_autograd(tensors: Sequence[object]) -> None:
    """So that it refuses a backward pass through values that have since been overwritten."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)
