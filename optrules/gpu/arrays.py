"""Reads and checks arrays that have `__cuda_array_interface__`."""

import math
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from optrules.graph import Shape


class View(NamedTuple):
    """`layout` is None for C order, or else the strides of the axes longer than 1.

    The array's bytes lie from `address + low` up to `address + high`.
    """

    label: str
    address: int
    dtype: str
    shape: Shape
    layout: tuple[int, ...] | None
    read_only: bool
    stream: int | None
    low: int
    high: int


def detached(array: Any) -> Any:
    """torch gives the interface only for tensors that are outside autograd."""
    return array.detach() if hasattr(array, "requires_grad") else array


def wait_for(arrays: Sequence[Any]) -> None:
    """JAX gives out an array's address before it is computed, and names no stream to wait on."""
    kind: Any = getattr(sys.modules.get("jax"), "Array", None)
    for array in arrays if kind else ():
        if isinstance(array, kind):
            array.block_until_ready()


def is_on_device(array: Any) -> bool:
    return hasattr(detached(array), "__cuda_array_interface__")


def view_of(array: Any, label: str) -> View:
    try:
        interface = detached(array).__cuda_array_interface__
    except AttributeError:
        raise TypeError(
            f"{label} is a {type(array).__name__} with no __cuda_array_interface__. "
            "Give a dense array that is on the GPU."
        ) from None
    if interface.get("mask") is not None:
        raise ValueError(f"{label} has a mask. Give an array without one.")
    dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
    address, read_only = interface["data"]
    name = str(getattr(array, "dtype", dtype) if dtype.kind == "V" else dtype)  # Such as bfloat16.
    size, stream = dtype.itemsize, interface.get("stream")
    if 0 in shape:
        return View(label, 0, name, shape, None, read_only, stream, 0, 0)
    layout, low, high = None, 0, size * math.prod(shape)
    if interface.get("strides") is not None:
        axes = [(n, int(x)) for n, x in zip(shape, interface["strides"], strict=True) if n > 1]
        lengths = [n for n, _ in axes]
        if any(x != size * math.prod(lengths[i + 1 :]) for i, (_, x) in enumerate(axes)):
            layout = tuple(stride for _, stride in axes)
            low = sum(min(0, (n - 1) * stride) for n, stride in axes)
            high = sum(max(0, (n - 1) * stride) for n, stride in axes) + size
    if any(x % size for x in (address, *(layout or ()))):
        raise ValueError(f"{label} has elements that do not start at multiples of {size} bytes.")
    return View(label, address, name, shape, layout, read_only, stream, low, high)


def fingerprints(arrays: Sequence[Any]) -> list[tuple[Any, ...]]:
    """For each array, a tuple that changes if its view does.

    If only its first item changes, that is a new address on the same device.
    """
    # torch is slow to build its interface, which names no stream.
    tensor = _torch_tensor()
    return [
        (x.data_ptr(), x.dtype, x.shape, x.stride(), x.get_device())
        if isinstance(x, tensor) and not x.is_sparse
        else (None, dict(getattr(x, "__cuda_array_interface__", ())))
        for x in arrays
    ]


def is_unordered(array: Any, view: View) -> bool:
    """Whether its library, as JAX does, may reuse its memory on a stream that it does not name."""
    return view.stream is None and not isinstance(array, _torch_tensor())


def _torch_tensor() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", ())


def refuse_overlaps(params: Sequence[View], grads: Sequence[View]) -> None:
    """One thread would write what another reads."""
    for view in params:
        if view.layout is not None and _overlaps_itself(view):
            raise ValueError(f"{view.label} has elements that share memory. Give it its own copy.")
    views = [*params, *grads]
    lows = np.array([view.address + view.low for view in views])
    order = np.argsort(lows)
    ends = np.searchsorted(
        lows[order], np.array([view.address + view.high for view in views])[order]
    )
    for rank in np.flatnonzero(ends > np.arange(len(views)) + 1):
        for other in order[rank + 1 : ends[rank]]:
            i, j = sorted((order[rank], other))
            first, second = views[i], views[j]
            if i < len(params) and np.shares_memory(_unread(first), _unread(second)):
                raise ValueError(
                    f"{first.label} shares memory with {second.label[0].lower()}{second.label[1:]}"
                    ". List each parameter once, and keep gradients apart from them."
                )


def _overlaps_itself(view: View) -> bool:
    reach = np.dtype(view.dtype).itemsize
    lengths = [n for n in view.shape if n > 1]
    for stride, length in sorted(zip(map(abs, view.layout or ()), lengths, strict=True)):
        if stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def _unread(view: View) -> np.ndarray:
    """A NumPy array at the view's address, to compare layouts. Reading it would crash."""
    interface = {
        "data": (view.address, True),
        "typestr": np.dtype(view.dtype).str,
        "shape": tuple(n for n in view.shape if n != 1),
        "strides": view.layout,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
