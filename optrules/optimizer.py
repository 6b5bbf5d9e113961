"""`optrules.Optimizer`: the kernels for arrays of any kind."""

import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.sharedvalue import SharedVariable

from optrules.arrays.array_step import array_step, printable
from optrules.arrays.devices import backend_for
from optrules.arrays.given_parameters import read_parameters
from optrules.arrays.packed_state import InMemory, packed_state
from optrules.arrays.staging import DeviceCopy, gradient_copy
from optrules.arrays.stepper import Stepper, tell_autograd
from optrules.arrays.views import View, torch_tensor
from optrules.calling.arguments import one_for_each
from optrules.calling.rules import Rule
from optrules.graph import Tensor
from optrules.records.entries import Entry, overwrite
from optrules.records.record import record_of, shared_entries
from optrules.stacks.parameters import Named, as_list, refuse_shared_memory
from optrules.stacks.stack import resolve


class Optimizer:
    """Runs `rule` on your own arrays, in place, with no PyTensor function.

    `params` is an array, an iterable of arrays, or a mapping from names to them. They are NumPy
    arrays, torch tensors or shared variables, which run on the CPU, or else device arrays, which
    run on their GPU. They may be float32, float64, bfloat16 or float16, in any layout.

    `save`, `load`, `metrics` and `averaged` take it as they take updates.
    """

    requires_gpu = False

    def __init__(self, rule: Rule[...], params: object) -> None:
        self._rule = stepped = rule = printable(rule)
        self._params, self._given = read_parameters(params)
        base, self._learning_rate = rule.layers[-1], None
        rate = base.options.get("learning_rate")
        if type(rate) in (int, float) and base.definition.kinds["learning_rate"].numeric:
            self._learning_rate = pytensor.shared(float(rate), "learning_rate")
            stepped = rule(learning_rate=self._learning_rate)
        self._step = step = array_step(resolve(stepped, self._params), self._params)
        self._is_staged = self.requires_gpu and not self._given
        if self._is_staged:
            refuse_shared_memory(self._params, step.stack.trained)
        arrays = self._arrays()
        backend = backend_for(self._params, arrays, self.requires_gpu)
        self._stepper = Stepper(rule, step, self._params, arrays, backend)
        entries = self._parameter_entries() + packed_state(self._stepper)
        self._stepper.compile()
        self.optrules_records = [record_of(rule, step.stack, entries)]

    def step(
        self,
        grads: object,
        *,
        loss: object = None,
        learning_rate: float | None = None,
        stream: int | None = None,
    ) -> None:
        """Take one step. On a GPU, queue it and return without waiting.

        Args:
            grads: In the order of `params`, or a mapping with their names or variables as keys.
                None leaves that parameter and its state alone.
            loss: A number or a scalar array, for rules that need it.
            learning_rate: Replaces a constant rate for this step.
            stream: The handle of one more CUDA stream to keep order with.
        """
        if stream is not None and (type(stream) is not int or stream < 0):
            raise TypeError(f"stream must be a CUDA stream's handle, as an int, not {stream!r}.")
        given, ordered, arrays = self._rate(learning_rate), self._in_order(grads), self._arrays()
        if self._is_staged:
            ordered = list(map(gradient_copy, ordered, self._params))
        self._stepper.run(arrays, ordered, loss, stream, given)
        if self._is_staged:
            self.synchronize()
            for p, copy in zip(self._params, arrays, strict=True):
                overwrite(p.variable, copy.get())

    def synchronize(self) -> None:
        """Wait for the queued steps, and raise if one of them failed a check such as `patience`."""
        self._stepper.backend.check(wait=True)

    def __getstate__(self) -> dict[str, object]:
        """For `copy.deepcopy` and pickle."""
        (record,) = self.optrules_records
        record.refuse_while_averaged("be copied")
        arrays = self._given or [p.variable for p in self._params]
        return {
            "rule": self._rule,
            "params": [(p.name, x) for p, x in zip(self._params, arrays, strict=True)],
            "state": {x.name: np.array(x.read()) for x in record.entries if x.slot},
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Optimizer.__init__(self, saved["rule"], Named(saved["params"]))
        for entry in (x for x in self.optrules_records[0].entries if x.slot):
            entry.write(saved["state"][entry.name])

    def _arrays(self) -> list[Any]:
        arrays = self._given or [p.variable.get_value(borrow=True) for p in self._params]
        return list(map(DeviceCopy, arrays)) if self._is_staged else arrays

    def _parameter_entries(self) -> list[Entry]:
        if not self._given:
            return shared_entries(self._params, None)
        found: list[Entry] = []
        for p, array in zip(self._params, self._given, strict=True):
            find: Callable[[], View] = partial(self._stepper.operands.view, p.position, array)
            tell = partial(tell_autograd, [array] if isinstance(array, torch_tensor()) else [])
            form = None, p.label, p.variable.dtype, p.shape, None
            found.append(InMemory(*form, self._stepper.backend.memory, find, tell))
        return found

    def _in_order(self, grads: object) -> list[object]:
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

    def _rate(self, value: object) -> dict[Tensor, float]:
        if value is None:
            return {}
        if self._learning_rate is None or not isinstance(value, numbers.Real):
            raise TypeError(
                f"learning_rate={value!r} cannot replace the rate of {self._rule!r}. "
                "Both must be plain numbers."
            )
        cleaned = self._rule.layers[-1].definition.clean({"learning_rate": value})
        return {self._learning_rate: cleaned["learning_rate"]}
