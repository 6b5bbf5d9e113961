"""Copies on a GPU, for shared variables and their gradients, which are in main memory."""

import numpy as np

from optrules.arrays.views import is_on_device
from optrules.cuda import driver
from optrules.graph import Shape
from optrules.plan.library import interface
from optrules.stacks.parameters import Parameter


class DeviceCopy:
    """A copy of a NumPy array on the first GPU."""

    def __init__(self, value: object) -> None:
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


def gradient_copy(gradient: object, p: Parameter) -> DeviceCopy | None:
    if gradient is None:
        return None
    if is_on_device(gradient) or (array := np.asarray(gradient)).dtype.kind not in "iuf":
        raise TypeError(
            f"The gradient of {p.label} is a {type(gradient).__name__}. "
            "Shared variables take their gradients as real NumPy arrays."
        )
    return DeviceCopy(array if hasattr(gradient, "dtype") else array.astype(p.variable.dtype))
