"""Finds an optimizer's parameters and gradients at each step, and checks those that changed."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optrules.arrays.backend import Backend, MemoryBlock
from optrules.arrays.extents import Extents
from optrules.arrays.views import SIZES, View, dense_layout, fingerprints, is_negated, view_of
from optrules.cpu.host_arrays import array_at
from optrules.graph.checks import shape_message
from optrules.graph.overlaps import overlapping
from optrules.stacks.parameters import Parameter


class Arrangement(NamedTuple):
    """What the kernels depend on, by operand: layouts other than C order, and 16-bit dtypes."""

    layouts: tuple[tuple[int, tuple[int, ...]], ...]
    formats: tuple[tuple[int, str], ...]


class Operands:
    """The parameters and then the gradients. `find` sets the attributes for one step.

    A missing gradient has the address of a block of zeros.
    """

    arrangement: Arrangement
    streams: set[int | None]
    unordered: list[int]
    _extents: Extents | None

    def __init__(self, params: list[Parameter], arrays: list[Any], backend: Backend) -> None:
        self._params, self._backend, self._count = params, backend, len(params)
        self._labels = [f"Parameter {p.label}" for p in params]
        self._labels += [f"The gradient of {p.label}" for p in params]
        self.views = [self.view(i, x) for i, x in enumerate(arrays)]
        # Until a gradient comes, expect it to be like its parameter.
        self.views += [_dense(x) for x in self.views]
        self.addresses = np.zeros(len(self.views), "int64")
        self._forms: list[object] = [None] * len(self.views)
        self._of_parameters: object = None  # The last fingerprints.
        self._of_gradients: object = None
        self._known: set[int] = set()  # Addresses that were found to be the back end's.
        self._zeros: MemoryBlock | None = None
        self._zeros_size = 0
        self._summarize()
        self._look_at_parameters(arrays)

    def find(self, arrays: list[Any], grads: list[Any], missing: list[int]) -> list[Any]:
        """`missing` has the positions of the gradients that are None, in order.

        Returns the gradients, of which some may be copies that must outlive the step.
        """
        count, table = self._count, self.addresses
        self._look_at_parameters(arrays)
        present: Sequence[int] = range(count, 2 * count)
        given = grads
        if missing:
            present = [i for i, g in enumerate(grads, count) if g is not None]
            given = [g for g in grads if g is not None]
        addresses, columns = fingerprints(given)
        table[present if missing else slice(count, None)] = addresses
        is_known = not self._hides_devices or self._known.issuperset(addresses)
        if (missing, columns) != self._of_gradients or not is_known:
            if any(map(is_negated, given)):
                resolved = [g.resolve_neg() if is_negated(g) else g for g in grads]
                return self.find(arrays, resolved, missing)
            self._of_gradients = None
            self._look_again(present, given, addresses, zip(*columns, strict=True))
            self._of_gradients = missing, columns
        if missing:
            absent = np.array(missing) + count
            table[absent] = self._zeros_for(absent) - self._lows[absent]
        self._extents = self._extents or Extents(self.views, table)
        if suspects := [count + i for i in self._extents.suspects() if grads[i] is not None]:
            for i in suspects:
                self.view(i, grads[i - count])  # It refuses one that is at an unfit address.
            self._refuse_sharing([*range(count), *suspects])
        return grads

    def view(self, index: int, array: object) -> View:
        view, p = view_of(array, self._labels[index]), self._params[index % self._count]
        self._backend.require_here(view)
        is_parameter, allowed = index < self._count, [p.variable.dtype]
        if allowed == ["float32"]:
            allowed += ["bfloat16", "float16"]
        if "complex" in view.dtype:
            raise TypeError(f"{view.label} is complex. Keep its parts in a real tensor.")
        if view.dtype not in allowed:
            raise TypeError(f"{view.label} has dtype {view.dtype}. Convert it to {allowed[0]}.")
        if view.shape != p.shape:
            raise ValueError(shape_message(view.label, p.shape, view.shape))
        if is_parameter:
            if view.read_only:
                raise ValueError(f"{view.label} is read-only, so it cannot be updated in place.")
            _refuse_repeated_elements(view)
        return view

    def _look_at_parameters(self, arrays: list[Any]) -> None:
        if (found := fingerprints(arrays)) == self._of_parameters:
            return
        count, (addresses, columns) = self._count, found
        self._of_parameters = None
        self._look_again(range(count), arrays, addresses, zip(addresses, *columns, strict=True))
        self.addresses[:count] = addresses
        self._refuse_sharing(list(range(count)))
        self._of_parameters, self._extents = found, None

    def _look_again(
        self,
        indices: Iterable[int],
        arrays: Sequence[object],
        addresses: Sequence[int],
        forms: Iterable[object],
    ) -> None:
        changes = {}
        for i, array, address, form in zip(indices, arrays, addresses, forms, strict=True):
            is_new = self._hides_devices and address not in self._known
            is_odd = not address or address % SIZES[self.views[i].dtype]
            if form != self._forms[i] or is_new or is_odd:
                changes[i] = self.view(i, array), form
        if len(self._known) > 64 * len(self.views):
            self._known.clear()
        self._known.update(addresses)
        for i, (view, form) in changes.items():
            self.views[i], self._forms[i] = view, form
        if changes:
            self._summarize()

    def _summarize(self) -> None:
        views = list(enumerate(self.views))
        self.arrangement = Arrangement(
            tuple((i, x.layout) for i, x in views if x.layout is not None),
            tuple((i, x.dtype) for i, x in views if SIZES[x.dtype] == 2),
        )
        self.streams = {x.stream for x in self.views}
        self.unordered = [i - self._count for i, x in views[self._count :] if x.unordered]
        # An array that names a stream, or none at all, is not torch's, which tells its device.
        self._hides_devices = any(x.unordered or x.stream is not None for x in self.views)
        self._lows, self._highs = np.array([(x.low, x.high) for x in self.views]).T
        self._extents = None

    def _zeros_for(self, absent: np.ndarray) -> int:
        size = int((self._highs - self._lows)[absent].max())
        if self._zeros is None or size > self._zeros_size:
            with self._backend.memory.current():
                self._zeros, self._zeros_size = self._backend.memory.allocate(size), size
        return self._zeros.address

    def _refuse_sharing(self, indices: list[int]) -> None:
        """One thread would write what another reads."""
        views = [self.views[i]._replace(address=int(self.addresses[i])) for i in indices]
        # The arrays are never read, so their memory may be a device's.
        arrays = [array_at(x.address, f"V{SIZES[x.dtype]}", x.shape, x.strides) for x in views]
        for i, j in overlapping(arrays):
            if i < self._count:
                first, second = views[i].label, views[j].label
                raise ValueError(
                    f"{first} shares memory with {second[0].lower()}{second[1:]}. "
                    "List each parameter once, tie weights by using one tensor for both, and keep "
                    "gradients apart from them."
                )


def _refuse_repeated_elements(view: View) -> None:
    reach, strides = SIZES[view.dtype], view.layout or ()
    lengths = [n for n in view.shape if n > 1]
    for stride, length in sorted(zip(map(abs, strides), lengths, strict=False)):
        if stride < reach:
            raise ValueError(f"{view.label} has elements that share memory. Give it its own copy.")
        reach += stride * (length - 1)


def _dense(view: View) -> View:
    size = SIZES[view.dtype]
    extent = size * int(np.prod(view.shape))
    return view._replace(layout=view.layout and dense_layout(view, size), low=0, high=extent)
