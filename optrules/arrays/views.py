"""Where an array's elements are, be it NumPy's, torch's, or one with `__cuda_array_interface__`."""

import math
import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optrules.arrays import dlpack, ndarrays
from optrules.cpu.system import items_of
from optrules.graph import Shape

if TYPE_CHECKING:
    import torch

SIZES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
_CUDA_INTERFACE = "__cuda_array_interface__"


class View(NamedTuple):
    """`layout` is None for C order, or else the strides of the axes longer than 1.

    The array's bytes lie from `address + low` up to `address + high`. An `unordered` array's
    library, as JAX does, may reuse its memory on a stream that it does not name.
    """

    label: str
    address: int
    dtype: str
    shape: Shape
    layout: tuple[int, ...] | None
    low: int
    high: int
    read_only: bool = False
    on_device: bool = False
    stream: int | None = None
    unordered: bool = False

    @property
    def strides(self) -> list[int] | None:
        if self.layout is None:
            return None
        given = iter(self.layout)
        return [next(given) if n > 1 else 0 for n in self.shape]


class _NoTensor:
    pass


def torch_tensor() -> "type[torch.Tensor]":
    """The class, or one with no instances if torch has not been imported."""
    return getattr(sys.modules.get("torch"), "Tensor", _NoTensor)


def detached(array: Any) -> Any:
    """torch gives the interface only for tensors that are outside autograd."""
    return array.detach() if hasattr(array, "requires_grad") else array


def is_on_device(array: object) -> bool:
    if isinstance(array, torch_tensor()) and not _is_dense(array):
        return False
    return hasattr(detached(array), _CUDA_INTERFACE)


def is_negated(array: object) -> bool:
    """Whether it is a view whose memory holds the opposite sign."""
    return isinstance(array, torch_tensor()) and array.is_neg()


def _is_dense(tensor: "torch.Tensor") -> bool:
    return str(tensor.layout) == "torch.strided"


def view_of(array: Any, label: str) -> View:
    on_device = is_on_device(array)
    interface = detached(array).__cuda_array_interface__ if on_device else _on_host(array, label)
    if interface.get("mask") is not None or np.ma.isMaskedArray(array):
        raise ValueError(f"{label} has a mask. Give an array without one.")
    dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
    address, read_only = interface["data"]
    # The interface has no code for bfloat16, and some versions of torch give float16's.
    is_torch = isinstance(array, torch_tensor())
    name = str(getattr(array, "dtype", dtype) if is_torch or dtype.kind == "V" else dtype)
    if is_negated(array):
        raise ValueError(f"{label} is a negated view of another tensor. Give it its own copy.")
    size, stream = dtype.itemsize, interface.get("stream")
    layout, low, high = None, 0, size * math.prod(shape)
    if high and interface.get("strides") is not None:
        axes = [(n, int(x)) for n, x in zip(shape, interface["strides"], strict=True) if n > 1]
        lengths = [n for n, _ in axes]
        if any(x != size * math.prod(lengths[i + 1 :]) for i, (_, x) in enumerate(axes)):
            layout = tuple(stride for _, stride in axes)
            low = sum(min(0, (n - 1) * stride) for n, stride in axes)
            high = sum(max(0, (n - 1) * stride) for n, stride in axes) + size
    if high and not address:
        raise TypeError(
            f"{label} is a {type(array).__name__} with no memory of its own. Give a plain array, "
            "or for DTensors use optrules.torch.Optimizer."
        )
    if high and is_torch and address == size * array.storage_offset():
        raise ValueError(f"{label} is a view of storage that has been freed.")
    if high and any(x % size for x in (address, *(layout or ()))):
        raise ValueError(f"{label} has elements that do not start at multiples of {size} bytes.")
    unordered = on_device and stream is None and not is_torch
    where = address, name.removeprefix("torch."), shape, layout, low, high
    return View(label, *where, read_only, on_device, stream, unordered)


def _on_host(array: Any, label: str) -> dict[str, Any]:
    if isinstance(array, np.ndarray):
        return array.__array_interface__
    if not isinstance(array, torch_tensor()):
        raise TypeError(
            f"{label} is a {type(array).__name__}. Give a NumPy array, a torch tensor, or an array "
            "with __cuda_array_interface__."
        )
    if not array.is_cpu or not _is_dense(array) or (array.numel() and not array.data_ptr()):
        raise TypeError(
            f"{label} is a {type(array).__name__} on {array.device}, with layout {array.layout}. "
            "Give a dense tensor that is on the CPU or a CUDA device."
        )
    size = array.element_size()
    return {
        "typestr": f"V{size}",
        "shape": array.shape,
        "strides": [size * x for x in array.stride()],
        "data": (array.data_ptr(), False),
    }


def fingerprints(arrays: list[Any]) -> tuple[Sequence[int], Sequence[Sequence[object]]]:
    """The arrays' addresses, and columns of values that change if anything else in a view does.

    This runs at every step, so it keeps to what each library can tell quickly.
    """
    tensor = torch_tensor()
    first, found = arrays[0] if arrays else None, None
    if isinstance(first, tensor):
        found = dlpack.addresses_and_forms(tensor, items_of(arrays), len(arrays))
    elif isinstance(first, np.ndarray):
        found = ndarrays.addresses_and_forms(arrays)
    if found:
        return found[0], found[1:]
    kinds = set(map(type, arrays))
    try:  # As for torch before 2.10.
        if kinds and all(issubclass(kind, tensor) for kind in kinds):
            getters = [tensor.stride, tensor.get_device, tensor.is_neg]
            getters += [attrgetter("dtype"), attrgetter("shape")]
            return list(map(tensor.data_ptr, arrays)), [list(map(get, arrays)) for get in getters]
    except RuntimeError:  # A tensor has no storage.
        return _unknown(arrays)
    if len(kinds) > 1:
        each = [fingerprints([x]) for x in arrays]
        return [x for (x,), _ in each], [[columns for _, columns in each]]
    is_numpy = all(issubclass(kind, np.ndarray) for kind in kinds)
    name = "__array_interface__" if is_numpy else _CUDA_INTERFACE
    shown = [dict(getattr(x, name, ())) for x in arrays]
    if not all(shown):
        return _unknown(arrays)
    data = [x.pop("data") for x in shown]
    return [address for address, _ in data], [shown, [read_only for _, read_only in data]]


def _unknown(arrays: Sequence[object]) -> tuple[list[int], Sequence[Sequence[object]]]:
    """Fingerprints that match none, so that `view_of` is asked, and names the array at fault."""
    return [0] * len(arrays), [[object()] * len(arrays)]


def dense_layout(view: View, size: int) -> tuple[int, ...] | None:
    """The layout with no gaps, for elements of `size` bytes, that has the view's order of axes."""
    if view.layout is None:
        return None
    lengths, strides = [n for n in view.shape if n > 1], [0] * len(view.layout)
    for axis in np.argsort(np.abs(view.layout)):
        strides[axis], size = size, size * lengths[axis]
    return tuple(strides)
