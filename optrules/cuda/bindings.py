"""The few calls that a device needs: straight to the CUDA driver, or through pycuda."""

import ctypes
import struct
import sys
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, partial

import numpy as np

from optrules.cuda.grid import THREADS

# From cuda.h.
DEFAULT_STREAM, NOT_READY, _OUT_OF_MEMORY, _MAPPED = 1, 600, 2, 2
_MAJOR, _MINOR, _ARGUMENTS, _THEIR_SIZE = 75, 76, 1, 2

Freeing = Callable[[], object]
# Takes the number of blocks, and then the kernel's arguments.
Launch = Callable[..., None]


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(name: str, *args: object, on: ctypes.CDLL | None = None) -> None:
    if status := getattr(on or library(), name)(*args):
        error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"{name} failed with CUDA error {status}.")


def free_bytes() -> int:
    call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
    return free.value


def target_of(ordinal: int) -> str:
    card, parts = _card(ordinal), (c_int(), c_int())
    for part, attribute in zip(parts, (_MAJOR, _MINOR), strict=True):
        call("cuDeviceGetAttribute", byref(part), attribute, card)
    return "sm_{}{}".format(*(x.value for x in parts))


def _card(ordinal: int) -> c_int:
    call("cuDeviceGet", byref(card := c_int()), ordinal)
    return card


class DirectBinding:
    """One GPU's primary context. Its work goes to `stream`."""

    def __init__(self, ordinal: int) -> None:
        self.stream, self._context = DEFAULT_STREAM, c_void_p()
        self._call = partial(call, on=library())
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), _card(ordinal))
        self.handle = self._context.value

    def push(self) -> None:
        self._call("cuCtxPushCurrent_v2", self._context)

    def pop(self) -> None:
        self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", c_void_p(self.stream))

    def zeros(self, size: int) -> tuple[int, Freeing]:
        self._call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(size))
        self._call("cuMemsetD8Async", address, 0, c_size_t(size), c_void_p(self.stream))
        return address.value, partial(self._call, "cuMemFree_v2", address)

    def visible_int32(self) -> tuple[np.ndarray, int, Freeing]:
        """A zero in host memory, and the address at which kernels write it."""
        self._call("cuMemHostAlloc", byref(host := c_void_p()), c_size_t(4), _MAPPED)
        self._call("cuMemHostGetDevicePointer_v2", byref(address := c_uint64()), host, 0)
        number = np.ctypeslib.as_array(ctypes.cast(host, ctypes.POINTER(ctypes.c_int32)), (1,))
        number[0] = 0
        return number, address.value, partial(self._call, "cuMemFreeHost", host)

    def upload(self, address: int, array: np.ndarray) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes)

    def load(self, code: bytes) -> Callable[[str, str], Launch]:
        """What finds a kernel, by its name and its arguments' `struct` format."""
        self._call("cuModuleLoadData", byref(module := c_void_p()), code)
        return partial(self._kernel, module)

    def _copy(self, name: str, target: int, source: int, size: int) -> None:
        self._call(name, c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(self.stream))
        self.synchronize()

    def _kernel(self, module: c_void_p, name: str, signature: str) -> Launch:
        self._call("cuModuleGetFunction", byref(function := c_void_p()), module, name.encode())
        size = c_size_t(struct.calcsize(signature))
        data = ctypes.create_string_buffer(size.value)

        def launch(blocks: int, *args: int | bytes) -> None:
            struct.pack_into(signature, data, 0, *args)  # The driver copies them before it returns.
            places = _ARGUMENTS, ctypes.addressof(data), _THEIR_SIZE, ctypes.addressof(size), None
            shape, stream = (blocks, 1, 1, THREADS, 1, 1), c_void_p(self.stream)
            self._call("cuLaunchKernel", function, *shape, 0, stream, None, (c_void_p * 5)(*places))

        return launch


class PycudaBinding:
    """The same, always on the default stream, since pycuda cannot use another library's."""

    stream = DEFAULT_STREAM

    def __init__(self, ordinal: int) -> None:
        import pycuda.driver

        pycuda.driver.init()
        self._cuda, context = pycuda.driver, pycuda.driver.Device(ordinal).retain_primary_context()
        self.handle, self.synchronize = context.handle, context.synchronize
        self.push, self.pop = context.push, context.pop
        self.upload, self.download = self._cuda.memcpy_htod, self._cuda.memcpy_dtoh

    def zeros(self, size: int) -> tuple[int, Freeing]:
        try:
            memory = self._cuda.mem_alloc(size)
        except self._cuda.MemoryError as error:
            raise MemoryError from error
        self._cuda.memset_d8(memory, 0, size)
        return int(memory), memory.free

    def visible_int32(self) -> tuple[np.ndarray, int, Freeing]:
        flags = self._cuda.host_alloc_flags.DEVICEMAP
        number = self._cuda.pagelocked_zeros(1, np.int32, mem_flags=flags)
        return number, int(number.base.get_device_pointer()), number.base.free

    def load(self, code: bytes) -> Callable[[str, str], Launch]:
        module = self._cuda.module_from_buffer(code)

        def kernel(name: str, signature: str) -> Launch:
            launch = module.get_function(name).prepare(signature).prepared_async_call
            return lambda blocks, *args: launch((blocks, 1, 1), (THREADS, 1, 1), None, *args)

        return kernel
