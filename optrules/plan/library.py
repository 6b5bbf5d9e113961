"""The array library that makes a step's calls between its kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from optrules.graph import Shape
from optrules.plan.dataflow import Place
from optrules.plan.loops import Layouts, strides_of
from optrules.plan.stages import ArrayCall


class Library:
    """The array library that makes a step's calls, on arrays that it finds by their addresses."""

    xp: ModuleType = np

    def array(self, address: int, dtype: str, shape: Shape, strides: Sequence[int]) -> Any:
        raise NotImplementedError

    def store(self, value: Any, address: int, *form: Any) -> None:
        self.array(address, *form)[...] = value

    @contextmanager
    def calling(self) -> Iterator[None]:
        with np.errstate(all="ignore"):  # A guard may be about to skip this step.
            yield

    def call(
        self, calls: Sequence[ArrayCall], start: Callable[[int], int], layouts: Layouts
    ) -> None:
        """`start` gives the address of a buffer."""

        def where(place: Place) -> tuple[int, str, Shape, Sequence[int]]:
            strides = strides_of(place, place.shape, layouts)
            return start(place.buffer) + place.offset, place.dtype, place.shape, strides

        with self.calling():
            for function, (*given, result) in calls:
                self.store(
                    function(self.xp, *(self.array(*where(x)) for x in given)), *where(result)
                )


def interface(
    address: int, dtype: str, shape: Shape, strides: Sequence[int] | None
) -> dict[str, object]:
    """An array's `__array_interface__`, or its `__cuda_array_interface__`."""
    strides = tuple(strides) if strides else None
    form = {"shape": shape, "typestr": np.dtype(dtype).str, "strides": strides}
    return form | {"data": (address, False), "version": 3}
