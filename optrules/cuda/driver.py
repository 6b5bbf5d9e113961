"""Every call to pycuda and to the CUDA driver.

All work goes to the default stream of a device's primary context. pycuda can neither use another
library's stream nor tell whose a pointer is, so those two jobs call the driver itself.
"""

import ctypes
import shutil
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from optrules.cuda.grid import THREADS

if TYPE_CHECKING:
    from pycuda.driver import DeviceAllocation, Module

# Without fused multiply-adds, a value that two stages both compute has the same bits in each.
NVCC_OPTIONS = ["-std=c++17", "-fmad=false", "--disable-warnings"]

# From cuda.h.
_NO_DEVICE, _NOT_READY, _STREAM_LEGACY, _EVENT_DISABLE_TIMING = 100, 600, 1, 2
_POINTER_ATTRIBUTES = (ctypes.c_int * 3)(1, 2, 9)  # CONTEXT, MEMORY_TYPE, DEVICE_ORDINAL


def available() -> bool:
    """Whether there are pycuda, a driver, a GPU, and an nvcc that targets it. It never raises."""
    try:
        _require_target(0)
    except Exception:
        return False
    return True


@cache
def start() -> ModuleType:
    """Return `pycuda.driver`, initialized, or raise an error that says what is missing."""
    try:
        import pycuda
    except ImportError as error:
        raise ImportError(
            "optrules.gpu needs pycuda: pip install pycuda, or pip install '.[gpu]' in a clone."
        ) from error
    try:
        status = _library().cuInit(0)  # pycuda's own init crashes on the toolkit's stub driver.
    except OSError as error:
        raise RuntimeError(f"There is no NVIDIA driver ({error}). Install one.") from error
    if status == _NO_DEVICE:
        raise RuntimeError("The NVIDIA driver finds no GPU. Check CUDA_VISIBLE_DEVICES.")
    if status:
        raise RuntimeError(f"The NVIDIA driver does not start: CUDA error {status}.")
    if not shutil.which("nvcc"):
        raise RuntimeError("optrules.gpu needs nvcc on the PATH. It comes with the CUDA toolkit.")
    import pycuda.driver

    pycuda.driver.init()
    return pycuda.driver


def _require_target(ordinal: int) -> None:
    """Each toolkit compiles for only some generations of card."""
    target = "sm_{}{}".format(*start().Device(ordinal).compute_capability())
    if target not in (known := _nvcc_targets()):
        raise RuntimeError(
            f"GPU {ordinal} is {target}, but the nvcc on the PATH compiles only for "
            f"{', '.join(known)}. Install a CUDA toolkit that supports this card."
        )


@cache
def _nvcc_targets() -> list[str]:
    return subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()


def home_of(address: int, label: str) -> "Device":
    """The device whose primary context can use the memory at `address`."""
    start()
    context, kind, ordinal = ctypes.c_uint64(), ctypes.c_uint(), ctypes.c_int()
    answers = (ctypes.c_void_p * 3)(*map(ctypes.addressof, (context, kind, ordinal)))
    _call("cuPointerGetAttributes", 3, _POINTER_ATTRIBUTES, answers, ctypes.c_uint64(address))
    if not kind.value:
        raise ValueError(f"{label} points to memory that CUDA does not know. Was it freed?")
    home = device(ordinal.value)
    if context.value not in (0, home.context.handle):  # Memory from a pool has no context.
        raise ValueError(
            f"{label} was not made in its GPU's primary context. With pycuda, import "
            "pycuda.autoprimaryctx in place of pycuda.autoinit."
        )
    return home


class DeviceBlock:
    """An allocation, which is freed when this object goes."""

    def __init__(self, device: "Device", allocation: "DeviceAllocation", address: int) -> None:
        self.address = address
        # pycuda frees from another thread only if the context is already current there.
        weakref.finalize(self, device.free, allocation).atexit = False


class Device:
    """One GPU. Call its methods inside `with device.current():`."""

    def __init__(self, ordinal: int) -> None:
        _require_target(ordinal)
        self._cuda, self.ordinal = start(), ordinal
        self.context = self._cuda.Device(ordinal).retain_primary_context()
        self._lock = threading.RLock()
        self._modules: dict[str, Module] = {}
        self._held: deque[tuple[ctypes.c_void_p, Sequence[object]]] = deque()
        self._spare_events: list[ctypes.c_void_p] = []
        with self.current():
            self._event = _new_event()

    @contextmanager
    def current(self, streams: Iterable[int | None] = ()) -> Iterator[None]:
        """Work queued inside comes after what `streams` hold now, and before what they get next."""
        others = set(streams) - {None, 0, _STREAM_LEGACY}
        with self._lock:
            self.context.push()
            try:
                for stream in others:
                    self._order(stream, _STREAM_LEGACY)
                yield
                for stream in others:
                    self._order(_STREAM_LEGACY, stream)
            finally:
                self.context.pop()

    def allocate(self, size: int) -> DeviceBlock:
        """Zeroed memory."""
        size = max(size, 1)
        try:
            memory = self._cuda.mem_alloc(size)
        except self._cuda.MemoryError:
            free, _ = self._cuda.mem_get_info()
            raise MemoryError(
                f"GPU {self.ordinal} is out of memory: the optimizer needs {size:,} more bytes, "
                f"and {free:,} are free."
            ) from None
        self._cuda.memset_d8(memory, 0, size)
        return DeviceBlock(self, memory, int(memory))

    def free(self, allocation: "DeviceAllocation") -> None:
        with self.current():
            allocation.free()  # The driver first waits for queued kernels.

    def hold(self, arrays: Sequence[object]) -> None:
        """Keep the arrays alive until the work queued so far is done."""
        while self._held and _library().cuEventQuery(self._held[0][0]) != _NOT_READY:
            self._spare_events.append(self._held.popleft()[0])
        if arrays:
            event = self._spare_events.pop() if self._spare_events else _new_event()
            _call("cuEventRecord", event, ctypes.c_void_p(_STREAM_LEGACY))
            self._held.append((event, arrays))

    def visible_int32(self) -> tuple[np.ndarray, DeviceBlock]:
        """A zero in host memory, which lasts as long as the block by which kernels write it."""
        flags = self._cuda.host_alloc_flags.DEVICEMAP
        number = self._cuda.pagelocked_zeros(1, np.int32, mem_flags=flags)
        return number, DeviceBlock(self, number.base, int(number.base.get_device_pointer()))

    def upload(self, address: int, array: np.ndarray) -> None:
        if array.size:
            self._cuda.memcpy_htod(address, np.ascontiguousarray(array))

    def download(self, address: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.size:
            self._cuda.memcpy_dtoh(array, address)
        return array

    def synchronize(self) -> None:
        self.context.synchronize()
        self.hold(())

    def kernel(self, source: str, name: str, signature: str) -> Callable[..., None]:
        """Return `launch(blocks, *args)`. `signature` is the arguments' `struct` format."""
        if source not in self._modules:
            from pycuda.compiler import SourceModule

            self._modules[source] = SourceModule(source, options=NVCC_OPTIONS, no_extern_c=True)
        call = self._modules[source].get_function(name).prepare(signature).prepared_async_call
        return lambda blocks, *args: call((blocks, 1, 1), (THREADS, 1, 1), None, *args)

    def _order(self, first: int | None, then: int | None) -> None:
        _call("cuEventRecord", self._event, ctypes.c_void_p(first))
        _call("cuStreamWaitEvent", ctypes.c_void_p(then), self._event, 0)


device = cache(Device)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _new_event() -> ctypes.c_void_p:
    event = ctypes.c_void_p()
    _call("cuEventCreate", ctypes.byref(event), _EVENT_DISABLE_TIMING)
    return event


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        raise RuntimeError(f"{name} failed with CUDA error {status}.")
