"""`gpu.Optimizer`: an optimizer that always runs on a GPU."""

from typing import Any

import numpy as np

from optrules.arrays.backend import Backend
from optrules.arrays.optimizer import ArrayOptimizer
from optrules.arrays.views import is_on_device
from optrules.core.arguments import refuse_shared_memory
from optrules.core.entries import overwrite
from optrules.gpu import driver
from optrules.gpu.backend import Cuda
from optrules.graph import Shape
from optrules.plan.running import interface


class Optimizer(ArrayOptimizer):
    """Runs `rule` on a GPU, where its state stays. It is `optrules.Optimizer` with no CPU.

    `params` is an iterable of arrays with `__cuda_array_interface__`, or a mapping from names to
    them. They are updated in place. Shared variables work too, and are copied at each step.
    """

    def step(
        self, grads: Any, *, loss: Any = None, learning_rate: Any = None, stream: int | None = None
    ) -> None:
        """Queue one step, and return without waiting for it. See `optrules.Optimizer.step`."""
        if self._given:
            return super().step(grads, loss=loss, learning_rate=learning_rate, stream=stream)
        pairs = zip(self._in_order(grads), self._params, strict=True)
        grads = [
            g if g is None else _OnDevice(_real(g, p.label, p.variable.dtype)) for g, p in pairs
        ]
        self._copies = [_OnDevice(p.variable.get_value(borrow=True)) for p in self._params]
        super().step(grads, loss=loss, learning_rate=learning_rate, stream=stream)
        self.synchronize()
        for p, copy in zip(self._params, self._copies, strict=True):
            overwrite(p.variable, copy.get())

    def _choose_backend(self) -> Backend:
        if not self._given:
            refuse_shared_memory(self._params, self._step.stack.trained)
            self._copies = [_OnDevice(p.variable.get_value(borrow=True)) for p in self._params]
        return Cuda(self._arrays(), [f"Parameter {p.label}" for p in self._params])

    def _arrays(self) -> list[Any]:
        return self._given or self._copies


class _OnDevice:
    """A copy of a NumPy array on the first GPU."""

    def __init__(self, value: Any) -> None:
        value, self._device = np.asarray(value), driver.device(0)
        self._form: tuple[Shape, str] = value.shape, value.dtype.name
        with self._device.current():
            self._memory = self._device.allocate(value.nbytes)
            self._device.upload(self._memory.address, value)
        described = interface(self._memory.address, value.dtype.name, value.shape, None)
        self.__cuda_array_interface__ = described | {"stream": 1}

    def get(self) -> np.ndarray:
        with self._device.current():
            return self._device.download(self._memory.address, *self._form)


def _real(gradient: Any, label: str, dtype: str) -> np.ndarray:
    if is_on_device(gradient) or (array := np.asarray(gradient)).dtype.kind not in "iuf":
        raise TypeError(
            f"The gradient of {label} is a {type(gradient).__name__}. "
            "Shared variables take their gradients as real NumPy arrays."
        )
    return array if hasattr(gradient, "dtype") else array.astype(dtype)
