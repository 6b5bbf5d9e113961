"""What `optrules.Optimizer` and `gpu.Optimizer` share: all but the choice of a back end."""

import numbers
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable

from optrules.arrays import parameters
from optrules.arrays.backend import Backend, Run
from optrules.arrays.entries import InMemory
from optrules.arrays.memory import Followed, Resident
from optrules.arrays.operands import Arrangement, Operands
from optrules.arrays.standalone import Standalone, printable, standalone
from optrules.arrays.views import View, is_on_device, torch_tensor, view_of
from optrules.core.arguments import Adjustment, Parameter, as_list, one_for_each
from optrules.core.entries import Entry
from optrules.core.record import record_of, shared_entries
from optrules.core.rules import Rule
from optrules.graph import Tensor
from optrules.plan.running import Placement


class ArrayOptimizer:
    """A subclass gives `_choose_backend`."""

    def __init__(self, rule: Rule[Any], params: Any) -> None:
        self._rule = rule = printable(rule)
        self._params, self._given = parameters.read(params)
        self._step = step = standalone(rule, self._params, self._adjustments())
        for x in step.host_inputs:
            if not isinstance(x, SharedVariable) and x not in step.losses.values():
                raise TypeError(
                    f"{rule!r} depends on the symbolic input {x}, which has no value here. "
                    "Use a number, a shared variable or a schedule."
                )
        self._backend = backend = self._choose_backend()
        self._operands = operands = Operands(self._params, self._arrays(), backend)
        # Which of the parameters and gradients the rule reads, and as which buffers.
        read = {i: step.indices[x] for i, x in enumerate(step.tensors) if x in step.indices}
        self._sources, self._targets = np.array(list(read.items())).T
        self._addresses = np.ones(len(step.flow.buffers) + len(step.gates), "int64")
        self._tensors = {i: x for i, x in enumerate(self._given) if isinstance(x, torch_tensor())}
        with backend.memory.current():
            self._resident = resident = Resident(backend.memory, step, operands.views)
            self._followed = Followed(backend, step)
            self._program = lru_cache(4)(partial(_program, backend, step, read, resident))
            self._arrangement = operands.arrangement
            self._run = self._program(self._arrangement)
        for x, address in (resident.addresses | self._followed.addresses).items():
            self._addresses[step.indices[x]] = address
        entries = self._parameter_entries() + resident.entries
        self.optrules_records = [record_of(rule, step.stack, entries)]

    def step(
        self, grads: Any, *, loss: Any = None, learning_rate: Any = None, stream: int | None = None
    ) -> None:
        """Take one step. On a GPU, queue it and return without waiting.

        Args:
            grads: In the order of `params`, or a mapping with their names or variables as keys.
                None leaves that parameter and its state alone.
            loss: A number or a scalar array, for rules that need it.
            learning_rate: Replaces a constant rate for this step.
            stream: The handle of one more CUDA stream to keep order with.
        """
        backend, operands, step = self._backend, self._operands, self._step
        backend.check(wait=False)
        if stream is not None and (type(stream) is not int or stream < 0):
            raise TypeError(f"stream must be a CUDA stream's handle, as an int, not {stream!r}.")
        grads, missing = self._gradients(grads)
        if len(missing) == len(grads):
            return
        given = dict.fromkeys(step.losses.values(), 0.0) | self._rate(learning_rate)
        addresses, streams, held = self._addresses.copy(), {stream}, []
        if step.losses["host"] in step.indices:
            if isinstance(found := self._loss(loss), View):
                addresses[step.indices[step.losses[found.dtype]]] = found.address
                streams.add(found.stream)
                held += [loss] * found.unordered
            else:
                given[step.losses["host"]] = found
        data = self._followed.data(given)
        operands.find(self._arrays(), grads, missing)
        addresses[self._targets] = operands.addresses[self._sources]
        if missing:
            addresses[[step.gates[i] for i in missing if i in step.gates]] = 0
        with backend.memory.current(streams | operands.streams):
            if operands.arrangement is not self._arrangement:
                self._run = self._program(operands.arrangement)
                self._arrangement = operands.arrangement
            self._run(addresses, data)
            backend.memory.hold(held + [grads[i] for i in operands.unordered])
        tensors = self._tensors
        _tell_autograd(
            [x for i, x in tensors.items() if grads[i] is not None]
            if missing
            else [*tensors.values()]
        )

    def synchronize(self) -> None:
        """Wait for the queued steps, and raise if one of them failed a check such as `patience`."""
        self._backend.check(wait=True)

    def _choose_backend(self) -> Backend:
        raise NotImplementedError

    def _adjustments(self) -> Mapping[Parameter, Adjustment]:
        return {}

    def _arrays(self) -> list[Any]:
        return self._given or [p.variable.get_value(borrow=True) for p in self._params]

    def _parameter_entries(self) -> list[Entry]:
        if not self._given:
            return shared_entries(self._params, None)
        found: list[Entry] = []
        for p, array in zip(self._params, self._given, strict=True):
            find: Callable[[], View] = partial(self._operands.view, p.position, array)
            tell = partial(_tell_autograd, [array] if p.position in self._tensors else [])
            form = None, p.label, p.variable.dtype, p.shape, None
            found.append(InMemory(*form, self._backend.memory, find, tell))
        return found

    def _gradients(self, grads: Any) -> tuple[list[Any], list[int]]:
        """The gradients as arrays, and the positions of those that are None."""
        grads = self._in_order(grads)
        kinds = set(map(type, grads))
        missing = [i for i, g in enumerate(grads) if g is None] if type(None) in kinds else []
        if not all(map(self._backend.takes, kinds - {type(None)})):
            ready = self._backend.ready
            pairs = zip(grads, self._params, strict=True)
            grads = [g if g is None else ready(g, p.variable.dtype) for g, p in pairs]
        return grads, missing

    def _in_order(self, grads: Any) -> list[Any]:
        if not isinstance(grads, Mapping):
            return one_for_each(as_list(grads), self._params)
        left = {key if isinstance(key, SharedVariable) else str(key): g for key, g in grads.items()}
        found = []
        for p in self._params:
            if (key := p.variable if p.variable in left else p.label) not in left:
                raise ValueError(f"There is no gradient for parameter {p.label}.")
            found.append(left.pop(key))
        if left:
            key = next(iter(left))
            raise ValueError(f"There is a gradient for {key}, which is not one of the parameters.")
        return found

    def _rate(self, value: Any) -> dict[Tensor, float]:
        if value is None:
            return {}
        if self._step.learning_rate is None or not isinstance(value, numbers.Real):
            raise TypeError(
                f"learning_rate={value!r} cannot replace the rate of {self._rule!r}. "
                "Both must be plain numbers."
            )
        cleaned = self._rule._layers[-1]._definition.clean({"learning_rate": value})
        return {self._step.learning_rate: cleaned["learning_rate"]}

    def _loss(self, loss: Any) -> View | float:
        if not is_on_device(loss):
            loss = loss.detach().double() if isinstance(loss, torch_tensor()) else loss
            if np.shape(loss) != () or np.asarray(loss).dtype.kind not in "iuf":
                raise TypeError(
                    f"{self._rule!r} needs loss=, as a number or a scalar array, not {loss!r}."
                )
            return float(loss)
        view = view_of(self._backend.ready(loss, "float64"), "The loss")
        if set(view.shape) - {1} or view.dtype not in self._step.losses:
            raise TypeError(
                f"The loss must be one float32 or float64, not {view.dtype} of shape {view.shape}."
            )
        self._backend.require_here(view)
        return view


def _program(
    backend: Backend, step: Standalone, read: dict[int, int], resident: Resident, how: Arrangement
) -> Run:
    layouts = resident.layouts | {(read[i], 0): x for i, x in how.layouts if i in read}
    flow = step.variant({read[i]: x for i, x in how.formats if i in read})
    return backend.program(flow, Placement(layouts, step.gates))


def _tell_autograd(tensors: list[Any]) -> None:
    """So that it refuses a backward pass through values that have since been overwritten."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)
