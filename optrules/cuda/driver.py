"""One GPU: its memory, its kernels, and the order of its work with other libraries' streams."""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Protocol

import numpy as np

from optrules.cuda import bindings, nvrtc
from optrules.cuda.bindings import DEFAULT_STREAM, NOT_READY, Freeing, Launch, call

# From cuda.h.
_NO_DEVICE, _EVENT_DISABLE_TIMING = 100, 2
_POINTER_ATTRIBUTES = (ctypes.c_int * 3)(1, 2, 9)  # CONTEXT, MEMORY_TYPE, DEVICE_ORDINAL


def available() -> bool:
    """Whether there are a driver, a GPU, and an NVRTC that targets it. It never raises."""
    try:
        _target(0)
    except Exception:
        return False
    return True


def describe(ordinal: int) -> str:
    return f"{_target(ordinal)}, through {'pycuda' if find_spec('pycuda') else 'the driver'}"


@cache
def start() -> None:
    """Start the driver, or raise an error that says what is missing."""
    try:
        status = bindings.library().cuInit(0)
    except OSError as error:
        raise RuntimeError(f"There is no NVIDIA driver ({error}). Install one.") from error
    if status == _NO_DEVICE:
        raise RuntimeError("The NVIDIA driver finds no GPU. Check CUDA_VISIBLE_DEVICES.")
    if status:
        raise RuntimeError(f"The NVIDIA driver does not start: CUDA error {status}.")


def _target(ordinal: int) -> str:
    start()
    if (target := bindings.target_of(ordinal)) not in (known := nvrtc.targets()):
        raise RuntimeError(
            f"GPU {ordinal} is {target}, but NVRTC {nvrtc.version()} compiles only for "
            f"{', '.join(known)}. Install a release of NVRTC that supports this card."
        )
    return target


def home_of(address: int, label: str) -> "Device":
    """The device whose primary context can use the memory at `address`."""
    start()
    context, kind, ordinal = ctypes.c_uint64(), ctypes.c_uint(), ctypes.c_int()
    answers = (ctypes.c_void_p * 3)(*map(ctypes.addressof, (context, kind, ordinal)))
    call("cuPointerGetAttributes", 3, _POINTER_ATTRIBUTES, answers, ctypes.c_uint64(address))
    if not kind.value:
        raise ValueError(f"{label} points to memory that CUDA does not know. Was it freed?")
    home = device(ordinal.value)
    if context.value not in (0, home.handle):  # Memory from a pool has no context.
        raise ValueError(
            f"{label} was not made in its GPU's primary context. With pycuda, import "
            "pycuda.autoprimaryctx in place of pycuda.autoinit."
        )
    return home


class MemoryBlock(Protocol):
    """The memory lasts as long as this does."""

    @property
    def address(self) -> int: ...


class DeviceBlock:
    def __init__(self, device: "Device", address: int, free: Freeing) -> None:
        self.address = address
        weakref.finalize(self, device.free, free).atexit = False


class Device:
    """Call its methods inside `with device.current():`. It uses pycuda if that is installed."""

    def __init__(self, ordinal: int, binding: type[bindings.DirectBinding] | None = None) -> None:
        self.ordinal, self._target = ordinal, _target(ordinal)
        usual = bindings.PycudaBinding if find_spec("pycuda") else bindings.DirectBinding
        self._binding = (binding or usual)(ordinal)
        self.handle, self._lock = self._binding.handle, threading.RLock()
        self._modules: dict[str, Callable[[str, str], Launch]] = {}
        self._held: deque[tuple[ctypes.c_void_p, Sequence[object]]] = deque()
        self._spare_events: list[ctypes.c_void_p] = []
        with Device.current(self):
            self._event = _new_event()

    @contextmanager
    def current(self, streams: Iterable[int | None] = ()) -> Iterator[None]:
        """Work queued inside comes after what `streams` hold now, and before what they get next."""
        with self._lock:
            own = self._binding.stream
            others = {x or DEFAULT_STREAM for x in streams if x is not None} - {own}
            self._binding.push()
            try:
                for stream in others:
                    self._order(stream, own)
                yield
                for stream in others:
                    self._order(own, stream)
            finally:
                self._binding.pop()

    def allocate(self, size: int) -> MemoryBlock:
        """Zeroed memory."""
        try:
            return DeviceBlock(self, *self._binding.zeros(max(size, 1)))
        except MemoryError:
            raise MemoryError(
                f"GPU {self.ordinal} is out of memory: the optimizer needs {size:,} more bytes, "
                f"and {bindings.free_bytes():,} are free."
            ) from None

    def free(self, free: Freeing) -> None:
        """This may be on any thread, in the middle of other work."""
        with Device.current(self):
            free()  # The driver first waits for queued kernels.

    def hold(self, arrays: Sequence[object]) -> None:
        """Keep the arrays alive until the work queued so far is done."""
        while self._held and bindings.library().cuEventQuery(self._held[0][0]) != NOT_READY:
            self._spare_events.append(self._held.popleft()[0])
        if arrays:
            event = self._spare_events.pop() if self._spare_events else _new_event()
            call("cuEventRecord", event, ctypes.c_void_p(self._binding.stream))
            self._held.append((event, arrays))

    def visible_int32(self) -> tuple[np.ndarray, DeviceBlock]:
        """A zero in host memory, which lasts as long as the block by which kernels write it."""
        number, address, free = self._binding.visible_int32()
        return number, DeviceBlock(self, address, free)

    def upload(self, address: int, array: np.ndarray) -> None:
        if array.size:
            self._binding.upload(address, np.ascontiguousarray(array))

    def download(self, address: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.size:
            self._binding.download(array, address)
        return array

    def synchronize(self) -> None:
        self._binding.synchronize()
        self.hold(())

    def kernel(self, source: str, name: str, signature: str) -> Launch:
        """`signature` is the arguments' `struct` format."""
        if source not in self._modules:
            self._modules[source] = self._binding.load(nvrtc.cubin(source, self._target))
        return self._modules[source](name, signature)

    def _order(self, first: int, then: int) -> None:
        call("cuEventRecord", self._event, ctypes.c_void_p(first))
        call("cuStreamWaitEvent", ctypes.c_void_p(then), self._event, 0)


device = cache(Device)


def _new_event() -> ctypes.c_void_p:
    event = ctypes.c_void_p()
    call("cuEventCreate", ctypes.byref(event), _EVENT_DISABLE_TIMING)
    return event
