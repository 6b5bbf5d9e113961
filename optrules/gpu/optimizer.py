"""`gpu.Optimizer`: a rule that steps device arrays, outside any PyTensor function."""

import numbers
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable

from optrules.core.arguments import as_list, one_for_each, refuse_shared_memory
from optrules.core.entries import Entry, described
from optrules.core.record import record_of, shared_entries
from optrules.core.rules import Rule
from optrules.gpu import parameters
from optrules.gpu.arrays import View, is_on_device, is_unordered, view_of, wait_for
from optrules.gpu.entries import InDeviceMemory
from optrules.gpu.memory import Followed, Resident
from optrules.gpu.program import Program
from optrules.gpu.standalone import printable, standalone
from optrules.gpu.tensors import OnDevice, OnHost
from optrules.graph import Tensor
from optrules.plan.variants import with_fault


class Optimizer:
    """Runs `rule` on a GPU, where its state stays.

    `params` is an iterable of arrays with `__cuda_array_interface__`, or a mapping from names to
    them. They are updated in place. Shared variables work too, and are copied at each step.
    """

    def __init__(self, rule: Rule[Any], params: Any) -> None:
        self._rule = rule = printable(rule)
        self._params, arrays = parameters.read(params)
        self._step = step = standalone(rule, self._params)
        if not arrays:
            refuse_shared_memory(self._params, step.stack.trained)
        for x in step.host_inputs:
            if not isinstance(x, SharedVariable) and x not in step.losses.values():
                raise TypeError(
                    f"{rule!r} depends on the symbolic input {x}, which has no value here. "
                    "Use a number, a shared variable or a schedule."
                )
        self._tensors = OnDevice(self._params, arrays) if arrays else OnHost(self._params)
        self._device = device = self._tensors.device
        # Which of the parameters and gradients the rule reads, and as which buffers.
        self._read = {i: step.indices[x] for i, x in enumerate(step.tensors) if x in step.indices}
        self._sources, self._targets = np.array(list(self._read.items())).T

        flow = with_fault(step.flow)
        self._program = lru_cache(4)(lambda *layouts: Program(device, flow, dict(layouts)))
        self._addresses = np.zeros(len(flow.buffers), "int64")
        self._fault = np.zeros(1, "int32")
        with device.current():
            self._resident = Resident(device, step)
            self._followed = Followed(device, self._program().deliver, step)
            if step.flow.requirements:
                self._fault, self._fault_memory = device.visible_int32()
                self._addresses[-1] = self._fault_memory.address
        for x, address in (self._resident.addresses | self._followed.addresses).items():
            self._addresses[step.indices[x]] = address
        self.optrules_records = [record_of(rule, step.stack, self._entries())]

    def step(
        self, grads: Any, *, loss: Any = None, learning_rate: Any = None, stream: int | None = None
    ) -> None:
        """Queue one step, and return without waiting for it.

        `grads` is in the order of `params`, or a mapping with their names or variables as keys.
        `loss`, a number or a device scalar, is for rules that need it. `learning_rate` replaces a
        constant rate for this step. `stream` is the handle of one more stream to keep order with.
        """
        if self._fault[0]:
            self.synchronize()
        if stream is not None and (type(stream) is not int or stream < 0):
            raise TypeError(f"stream must be a CUDA stream's handle, as an int, not {stream!r}.")
        tensors, step, addresses = self._tensors, self._step, self._addresses.copy()
        given = dict.fromkeys(step.losses.values(), 0.0) | self._rate(learning_rate)
        streams, held = {stream}, []
        if step.losses["host"] in step.indices:
            if isinstance(found := self._loss(loss), View):
                addresses[step.indices[step.losses[found.dtype]]] = found.address
                streams.add(found.stream)
                held += [loss] * is_unordered(loss, found)
            else:
                given[step.losses["host"]] = found
        data = self._followed.data(given)
        grads = self._in_order(grads)
        wait_for([*grads, loss])
        tensors.find(grads)
        addresses[self._targets] = tensors.addresses[self._sources]
        layouts = [(self._read[i], x) for i, x in tensors.layouts.items() if i in self._read]
        with self._device.current(streams | tensors.streams):
            program = self._program(*layouts)
            self._followed.mirror.update(data)
            program.run(addresses)
            self._device.hold(held + [grads[i] for i in tensors.unordered])
        if isinstance(tensors, OnHost):
            self.synchronize()
            tensors.copy_back()

    def synchronize(self) -> None:
        """Wait for the queued steps, and raise if one of them failed a check such as `patience`."""
        with self._device.current():
            self._device.synchronize()
        if number := int(self._fault[0]):
            self._fault[0] = 0
            _, error, message = self._step.flow.requirements[number - 1]
            raise error(message)

    def _entries(self) -> list[Entry]:
        device, tensors = self._device, self._tensors
        if isinstance(tensors, OnHost):
            found = shared_entries(self._params, None)
        else:
            found = [
                InDeviceMemory(
                    *(None, p.label, p.variable.dtype, p.shape, None),
                    *(device, partial(tensors.parameter, p.position)),
                )
                for p in self._params
            ]
        for slot in self._step.store.slots.values():
            find = partial(self._resident.view_of, slot)
            found.append(InDeviceMemory(**described(slot), device=device, find=find))
        return found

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
            if np.shape(loss) != () or np.asarray(loss).dtype.kind not in "iuf":
                raise TypeError(
                    f"{self._rule!r} needs loss=, as a number or a device scalar, not {loss!r}."
                )
            return float(loss)
        view = view_of(loss, "The loss")
        if set(view.shape) - {1} or view.dtype not in self._step.losses:
            raise TypeError(
                f"The loss must be one float32 or float64, not {view.dtype} of shape {view.shape}."
            )
        self._tensors.require_here(view)
        return view
