"""Device arrays of any layout, and an `Optimizer` to set beside `harness.Run`."""

import numpy as np
import pytensor
from harness import Late, loss_of
from on_arrays import whole

import optrules
from optrules import gpu
from optrules.cuda import driver


class DeviceArray:
    """A view of an allocation of exactly the size that it needs."""

    def __init__(self, value, layout=whole, ordinal=0, **interface):
        value = np.asarray(value)
        self._base, self._view = layout(value)
        view = self._view(self._base)
        view[...] = value
        self._device = driver.device(ordinal)
        with self._device.current():
            self._memory = self._device.allocate(self._base.nbytes)
            self._device.upload(self._memory.address, self._base)
        self.address = self._memory.address + view.ctypes.data - self._base.ctypes.data
        self.__cuda_array_interface__ = {
            "shape": view.shape,
            "typestr": view.dtype.str,
            "data": (self.address if view.size else 0, False),
            "strides": None if layout is whole else view.strides,
            "version": 3,
        } | interface

    @classmethod
    def unwritten(cls, like):
        return cls(np.full(like.nbytes, 255, "uint8").view(like.dtype).reshape(like.shape))

    def get(self):
        with self._device.current():
            base = self._device.download(self._memory.address, self._base.shape, self._base.dtype)
        view = self._view(base)
        value = view.copy()
        view[...] = self._view(self._base)
        assert base.tobytes() == self._base.tobytes(), "Memory between the elements was written."
        return value


class GpuRun:
    def __init__(self, rule, *values, layouts=(whole,), names="abcdefghijklmnopqrstuvwxyz"):
        values = [x if isinstance(x, np.ndarray) else np.array(x, "float64") for x in values]
        self.dtypes = [x.dtype for x in values]
        if isinstance(rule, Late):  # It holds variables, which only shared parameters can match.
            self.params = [pytensor.shared(x, name) for x, name in zip(values, names, strict=False)]
            self.optimizer = gpu.Optimizer(rule.make(self.params), self.params)
            return
        self.params = [DeviceArray(x, layouts[i % len(layouts)]) for i, x in enumerate(values)]
        named = dict(zip(names, self.params, strict=False))
        self.optimizer = gpu.Optimizer(rule, named if len(named) == len(values) else self.params)

    def step(self, *grads, layouts=(whole,), **options):
        arrays = [
            DeviceArray(np.asarray(g, dtype), layouts[i % len(layouts)])
            for i, (g, dtype) in enumerate(zip(grads, self.dtypes, strict=True))
        ]
        if not isinstance(self.params[0], DeviceArray):
            arrays = [x.get() for x in arrays]
        self.optimizer.step(arrays, **{"loss": loss_of(grads)} | options)
        self.optimizer.synchronize()
        return self.values[0] if len(self.params) == 1 else self.values

    @property
    def values(self):
        return [p.get() if isinstance(p, DeviceArray) else p.get_value() for p in self.params]

    def state(self, slot):
        """As `Run.state`."""
        state = optrules.state_dict(self.optimizer)
        return np.concatenate(
            [x.ravel() for name, x in state.items() if name.split("[")[0] == slot]
        )

    def bits(self, leaving_out=()):
        state = optrules.state_dict(self.optimizer)
        return {name: x.tobytes() for name, x in state.items() if not name.startswith(leaving_out)}
