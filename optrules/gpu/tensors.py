"""Where an `Optimizer` finds its parameters and gradients at each step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optrules.core.arguments import Parameter
from optrules.core.entries import overwrite
from optrules.gpu import driver
from optrules.gpu.arrays import (
    View,
    fingerprints,
    is_on_device,
    is_unordered,
    refuse_overlaps,
    view_of,
)
from optrules.graph.checks import shape_message


class Operands:
    """The parameters and then the gradients. `find(grads)` sets the attributes for one step.

    `unordered` numbers the gradients whose memory could be reused out of order with the step.
    """

    device: driver.Device
    addresses: np.ndarray
    layouts: dict[int, tuple[int, ...]]
    streams: set[int | None]

    def __init__(self, params: list[Parameter]) -> None:
        self._params, self.layouts, self.streams = params, {}, set()
        self.unordered: list[int] = []
        self._labels = [f"Parameter {p.label}" for p in params]
        self._labels += [f"The gradient of {p.label}" for p in params]

    def require_here(self, view: View) -> None:
        if view.address and (home := driver.home_of(view.address, view.label)) is not self.device:
            raise ValueError(
                f"{view.label} is on GPU {home.ordinal}, but the optimizer is on GPU "
                f"{self.device.ordinal}. Move it there."
            )

    def _check(self, index: int, dtype: str, shape: tuple[int, ...]) -> None:
        p, label = self._params[index % len(self._params)], self._labels[index]
        if dtype != p.variable.dtype:
            raise TypeError(f"{label} has dtype {dtype}. Convert it to {p.variable.dtype}.")
        if shape != p.shape:
            raise ValueError(shape_message(label, p.shape, shape))


class OnDevice(Operands):
    """The user's own device arrays. Only those that have changed are checked again."""

    def __init__(self, params: list[Parameter], arrays: list[Any]) -> None:
        super().__init__(params)
        self._arrays = arrays
        self._views: list[View] = []
        self._marks: list[tuple[Any, ...]] = [()] * len(self._labels)
        views = [self._view(i, x) for i, x in enumerate(arrays)]
        refuse_overlaps(views, [])
        homes = (driver.home_of(x.address, x.label) for x in views if x.address)
        self.device = next(homes, None) or driver.device(0)
        for view in views:
            self.require_here(view)

    def find(self, grads: Sequence[Any]) -> None:
        arrays = [*self._arrays, *grads]
        marks = fingerprints(arrays)
        if marks == self._marks:
            return
        views, count = [], len(self._arrays)
        for i, (mark, old) in enumerate(zip(marks, self._marks, strict=True)):
            if mark == old:
                views.append(self._views[i])
            elif mark[1:] == old[1:]:
                views.append(self._views[i]._replace(address=mark[0]))
            else:
                views.append(self._view(i, arrays[i]))
                self.require_here(views[i])
        refuse_overlaps(views[:count], views[count:])
        self.addresses = np.array([view.address for view in views], "int64")
        self.layouts = {i: view.layout for i, view in enumerate(views) if view.layout is not None}
        self.streams = {view.stream for view in views}
        self.unordered = [i for i, view in enumerate(views[count:]) if is_unordered(grads[i], view)]
        self._views, self._marks = views, marks

    def parameter(self, index: int) -> View:
        return self._view(index, self._arrays[index])

    def _view(self, index: int, array: Any) -> View:
        view = view_of(array, self._labels[index])
        self._check(index, view.dtype, view.shape)
        if view.read_only and index < len(self._arrays):
            raise ValueError(f"{view.label} is read-only, so it cannot be updated in place.")
        return view


class OnHost(Operands):
    """Shared variables and NumPy gradients, copied to the first GPU and back at each step."""

    def __init__(self, params: list[Parameter]) -> None:
        super().__init__(params)
        self.device = driver.device(0)
        sizes = [p.variable.get_value(borrow=True).nbytes for p in params]
        with self.device.current():
            self._memory = [self.device.allocate(size) for size in 2 * sizes]
        self.addresses = np.array([memory.address for memory in self._memory], "int64")

    def find(self, grads: Sequence[Any]) -> None:
        values = [np.asarray(p.variable.get_value(borrow=True)) for p in self._params]
        for p, g in zip(self._params, grads, strict=True):
            if is_on_device(g) or (array := np.asarray(g)).dtype.kind not in "iuf":
                raise TypeError(
                    f"The gradient of {p.label} is a {type(g).__name__}. "
                    "Shared variables take their gradients as real NumPy arrays."
                )
            values.append(array if hasattr(g, "dtype") else array.astype(p.variable.dtype))
        for index, value in enumerate(values):
            self._check(index, str(value.dtype), value.shape)
        with self.device.current():
            for memory, value in zip(self._memory, values, strict=True):
                self.device.upload(memory.address, value)

    def copy_back(self) -> None:
        with self.device.current():
            values = [
                self.device.download(memory.address, p.shape, p.variable.dtype)
                for p, memory in zip(self._params, self._memory, strict=False)
            ]
        for p, value in zip(self._params, values, strict=True):
            overwrite(p.variable, value)
