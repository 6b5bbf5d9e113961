"""Runs an optimizer's steps on one GPU."""

from collections.abc import Sequence

import numpy as np

from optrules.arrays.backend import Memory, Run
from optrules.arrays.device_libraries import library_of
from optrules.arrays.torch_device import torch_device
from optrules.arrays.views import View, is_on_device, torch_tensor, view_of
from optrules.cuda import driver
from optrules.cuda.program import Mirror, Program
from optrules.plan.dataflow import Dataflow, Requirement
from optrules.plan.loops import Layouts
from optrules.plan.variants import with_fault


class Cuda:
    """The device is that of the first of `arrays`, whose library will do the matrix products."""

    def __init__(self, arrays: Sequence[object], labels: list[str]) -> None:
        views = (view_of(x, label) for x, label in zip(arrays, labels, strict=True))
        homes = (driver.home_of(x.address, x.label) for x in views if x.high and x.on_device)
        device = next(homes, None) or driver.device(0)
        if isinstance(arrays[0], torch_tensor()):
            device = torch_device(device.ordinal)
        self._device = device
        self.memory: Memory = device
        self._library = library_of(arrays[0], device)
        self._requirements: tuple[Requirement, ...] = ()
        self._fault = np.zeros(1, "int32")

    def require_here(self, view: View) -> None:
        if not view.on_device:
            raise TypeError(
                f"{view.label} is in main memory, with no __cuda_array_interface__. "
                "Give an array that is on the GPU."
            )
        if not view.high:
            return
        if (home := driver.home_of(view.address, view.label).ordinal) != self._device.ordinal:
            raise ValueError(
                f"{view.label} is on GPU {home}, but the optimizer is on GPU "
                f"{self._device.ordinal}. Move it there."
            )

    def takes(self, kind: type) -> bool:
        return not hasattr(kind, "block_until_ready")

    def ready(self, value: object, dtype: str) -> object:
        """JAX gives out an array's address before it is computed, and names no stream."""
        if hasattr(value, "block_until_ready") and is_on_device(value):
            value.block_until_ready()
        return value

    def follow(self, size: int) -> int:
        self._followed = Mirror(self._device, size)
        return self._followed.address

    def program(self, flow: Dataflow, layouts: Layouts) -> Run:
        if flow.requirements and not self._requirements:
            self._fault, self._fault_memory = self._device.visible_int32()
            self._requirements = flow.requirements
        fault = [self._fault_memory.address] if flow.requirements else []
        program = Program(self._device, with_fault(flow), layouts, self._library)
        followed = self._followed

        def run(addresses: np.ndarray, data: bytes) -> None:
            followed.update(data, program.deliver)
            program.run(np.append(addresses, fault) if fault else addresses)

        return run

    def check(self, wait: bool) -> None:
        if wait or self._fault[0]:
            with self._device.current():
                self._device.synchronize()
            if number := int(self._fault[0]):
                self._fault[0] = 0
                _, error, message = self._requirements[number - 1]
                raise error(message)
