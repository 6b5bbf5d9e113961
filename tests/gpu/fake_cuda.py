"""The parts of pycuda and of the CUDA driver that optrules calls, run by device.cpp.

Queued work runs as late as CUDA would allow, so a missing wait gives a wrong answer.
"""

import ctypes
import hashlib
import itertools
import mmap
import os
import re
import shutil
import struct
import subprocess
import tempfile
import threading
from collections import defaultdict
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from optrules.cuda import bindings, driver, nvrtc

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++17", "-ffp-contract=off", "-fcf-protection=none"]
COMPILE += ["-fsanitize=address,alignment,bounds,bool", "-fno-sanitize-recover=all"]
# Checks as calls, which compile in two thirds of the time.
COMPILE += ["--param=asan-instrumentation-with-call-threshold=0", "--param=asan-use-after-return=0"]
COMPILE += ["-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
KERNELS = [*COMPILE, "-w", "-fPIC"]
ALLOCATE, FREE, WRITE, READ, FIND, LAUNCH, MAP = range(7)
DEFAULT_STREAM = 1


def split(source):
    """The prelude, and the text of each stage, with N for its number."""
    prelude, *stages = re.split(r"(?=DEVICE void stage_\d+_loop_0\()", source)
    return prelude, [x.replace(f"stage_{i}", "stage_N").strip() for i, x in enumerate(stages)]


class OutOfMemoryError(Exception):
    pass


class Stream:
    def __init__(self):
        self.work, self.done = [], 0

    def run(self, until=None):
        while self.done < (len(self.work) if until is None else until):
            action, self.work[self.done] = self.work[self.done], None
            self.done += 1
            action()


class Allocation:
    def __init__(self, gpu, size):
        self.gpu, self.address = gpu, gpu.ask(ALLOCATE, size=size)
        gpu.homes[self.address] = (size, gpu.context_handle(gpu.current), gpu.current)

    def __int__(self):
        return self.address

    def free(self):
        gpu, address = self.gpu, self.address
        assert gpu.homes.pop(address)[2] == gpu.current
        gpu.queue(lambda: gpu.ask(FREE, address))


class Mapped(mmap.mmap):
    def get_device_pointer(self):
        return self.address

    def free(self):
        pass


class FakeGpu:
    """`waits` lists the calls that block the host, and `launches` the kernels by name."""

    def __init__(self, folder):
        self.folder, self.libraries = folder, {}
        program = folder / "device"
        flags = ["-O1", "-rdynamic", "-U_FORTIFY_SOURCE"]
        subprocess.run([*COMPILE, *flags, HERE / "device.cpp", "-o", program, "-ldl"], check=True)
        shim = shutil.copy(HERE / "shim.h", folder)  # g++ looks beside it for the precompiled form.
        subprocess.run([*KERNELS, "-x", "c++-header", shim], check=True)
        options = "detect_leaks=0:detect_stack_use_after_return=0:quarantine_size_mb=16"
        self.process = subprocess.Popen(
            program,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"ASAN_OPTIONS": options},
        )
        self.streams, self.events, self.homes = defaultdict(Stream), {}, {}
        self.waits, self.launches, self.compiled = [], [], []
        self.free_bytes, self.last_blocks, self.status = 2**40, None, 0
        self.capability = (9, 0)
        self._threads, self._handles = threading.local(), itertools.count(1)
        self.driver = SimpleNamespace(
            init=lambda: None,
            Device=self._device,
            MemoryError=OutOfMemoryError,
            host_alloc_flags=SimpleNamespace(DEVICEMAP=2),
            mem_alloc=self._mem_alloc,
            module_from_buffer=self._module,
            memset_d8=lambda to, byte, size: self.write(int(to), bytes([byte]) * size),
            memcpy_htod=self._memcpy_htod,
            memcpy_dtoh=self._memcpy_dtoh,
            pagelocked_zeros=self._pagelocked_zeros,
        )
        self._known = {}  # By the handles that the driver gives out.

    def ask(self, request, address=0, data=b"", size=None, first=0, count=0):
        size = len(data) if size is None else size
        self.process.stdin.write(struct.pack("5q", request, address, size, first, count) + data)
        self.process.stdin.flush()
        result = self.process.stdout.read(size) if request == READ else None
        reply = self.process.stdout.read(8)
        assert reply, "The device stopped. Its report is in the captured stderr."
        return struct.unpack("q", reply)[0] if result is None else result

    def queue(self, action, stream=DEFAULT_STREAM):
        self.streams[stream].work.append(action)

    def write(self, address, data, stream=DEFAULT_STREAM):
        self.queue(lambda: self.ask(WRITE, address, data), stream)

    def read(self, address, size, stream=DEFAULT_STREAM):
        self.streams[stream].run()
        return self.ask(READ, address, size=size)

    def mapped(self, size):
        """Memory that both processes see. Pages that nobody touches cost nothing."""
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            file.truncate(size)
            memory = Mapped(file.fileno(), size)
            memory.address = self.ask(MAP, data=f"{file.name}\0".encode(), count=size)
        self.homes[memory.address] = (size, 0, 0)
        return memory

    @staticmethod
    def context_handle(ordinal):
        return 1000 + ordinal

    @property
    def contexts(self):
        return vars(self._threads).setdefault("contexts", [])

    @property
    def current(self):
        assert self.contexts, "No context is current."
        return self.contexts[-1]

    def install(self, set_attribute, with_pycuda=False):
        """Put it where the driver and NVRTC would be."""
        set_attribute(bindings, "library", lambda: self)
        set_attribute(nvrtc, "cubin", lambda source, target: source.encode())
        set_attribute(nvrtc, "targets", lambda: ["sm_75", "sm_90"])
        set_attribute(nvrtc, "version", lambda: "13.0")
        set_attribute(driver, "find_spec", lambda name: with_pycuda)
        set_attribute(driver, "start", cache(driver.start.__wrapped__))
        set_attribute(driver, "device", cache(driver.Device))

    # pycuda

    def _device(self, ordinal):
        context = SimpleNamespace(
            handle=self.context_handle(ordinal),
            push=lambda: self.contexts.append(ordinal),
            pop=lambda: self.contexts.pop(),
            synchronize=lambda: self._wait("synchronize"),
        )
        return SimpleNamespace(retain_primary_context=lambda: context)

    def _wait(self, name, stream=DEFAULT_STREAM):
        self.waits.append((name, self.current))
        self.streams[stream].run()

    def _mem_alloc(self, size):
        assert size > 0
        self._wait("mem_alloc")
        if size > self.free_bytes:
            raise OutOfMemoryError
        return Allocation(self, size)

    def _memcpy_htod(self, address, array):
        assert array.flags.c_contiguous
        self.write(address, array.tobytes())
        self._wait("memcpy_htod")

    def _memcpy_dtoh(self, array, address):
        self._wait("memcpy_dtoh")
        array.reshape(-1).view("uint8")[:] = np.frombuffer(
            self.read(address, array.nbytes), "uint8"
        )

    def _pagelocked_zeros(self, shape, dtype, mem_flags):
        return np.ndarray(shape, dtype, self.mapped(8))

    def _module(self, code):
        """Its "machine code" is the source."""
        self.compiled.append(source := code.decode())
        prelude, texts = split(source)
        # Rules share many stages word for word, so each text is compiled once.
        names = [f"stage_{hashlib.sha256((prelude + x).encode()).hexdigest()}" for x in texts]
        new = {name: x for name, x in zip(names, texts, strict=True) if name not in self.libraries}
        if new or not self.libraries:
            renamed = "\n".join(x.replace("stage_N", name) for name, x in new.items())
            self.libraries |= dict.fromkeys([*new, "deliver"], self._built(prelude + renamed))
        symbols = {f"stage_{i}": name for i, name in enumerate(names)} | {"deliver": "deliver"}
        return SimpleNamespace(get_function=lambda name: self._function(name, symbols[name]))

    def _built(self, source):
        library = self.folder / f"{next(self._handles)}.so"
        # The device has loaded the standard libraries already.
        flags = ["-shared", "-nostdlib", "-include", self.folder / "shim.h", "-x", "c++", "-"]
        subprocess.run([*KERNELS, *flags, "-o", library], input=source.encode(), check=True)
        return library

    def _function(self, name, symbol):
        place = f"{self.libraries[symbol]}\0{symbol}\0"
        address, home = self.ask(FIND, data=place.encode()), self.current
        assert address

        def launch(grid, block, data, stream=DEFAULT_STREAM):
            assert (grid[1:], block, self.current) == ((1, 1), (256, 1, 1), home)
            assert 0 < grid[0] < 2**31
            assert len(data) <= 4096
            first = max(0, grid[0] - (self.last_blocks or grid[0]))
            self.launches.append(name)
            self.queue(lambda: self.ask(LAUNCH, address, data, first=first, count=grid[0]), stream)

        def prepare(signature):
            def call(grid, block, stream, *args):
                assert stream is None and all(type(x) in (int, bytes) for x in args)
                launch(grid, block, struct.pack(signature, *args))

            return SimpleNamespace(prepared_async_call=call)

        return SimpleNamespace(prepare=prepare, launch=launch)

    # The driver

    def cuInit(self, flags):
        return self.status

    def _give(self, answer, thing, number=None):
        answer._obj.value = number = number or next(self._handles)
        self._known[number] = thing
        return 0

    def cuDeviceGet(self, card, ordinal):
        card._obj.value = ordinal
        return 0

    def cuDeviceGetAttribute(self, answer, attribute, card):
        answer._obj.value = self.capability[attribute - 75]
        return 0

    def cuDevicePrimaryCtxRetain(self, context, card):
        context._obj.value = self.context_handle(card.value)
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value - self.context_handle(0))

    def cuCtxPopCurrent_v2(self, context):
        self.contexts.pop()

    def cuStreamSynchronize(self, stream):
        self._wait("synchronize", stream.value)

    def cuMemAlloc_v2(self, address, size):
        try:
            memory = self._mem_alloc(size.value)
        except OutOfMemoryError:
            return 2
        return self._give(address, memory, int(memory))

    def cuMemGetInfo_v2(self, free, total):
        free._obj.value = self.free_bytes

    def cuMemFree_v2(self, address):
        self._known.pop(address.value).free()

    def cuMemsetD8Async(self, address, byte, size, stream):
        self.write(address.value, bytes([byte]) * size.value, stream.value)

    def cuMemHostAlloc(self, host, size, flags):
        memory = self.mapped(8)
        return self._give(host, memory, np.frombuffer(memory, "uint8").ctypes.data)

    def cuMemHostGetDevicePointer_v2(self, address, host, flags):
        address._obj.value = self._known[host.value].address

    def cuMemFreeHost(self, host):
        assert host.value in self._known

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        self.write(target.value, ctypes.string_at(source.value, size.value), stream.value)

    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        def copy():
            ctypes.memmove(target.value, self.ask(READ, source.value, size=size.value), size.value)

        self.queue(copy, stream.value)

    def cuModuleLoadData(self, module, code):
        return self._give(module, self._module(code))

    def cuModuleGetFunction(self, function, module, name):
        return self._give(function, self._known[module.value].get_function(name.decode()))

    def cuLaunchKernel(self, function, *args):
        *shape, shared_bytes, stream, each, extra = args
        assert (shared_bytes, each, extra[0], extra[2], extra[4]) == (0, None, 1, 2, None)
        data = ctypes.string_at(extra[1], ctypes.c_size_t.from_address(extra[3]).value)
        self._known[function.value].launch(tuple(shape[:3]), tuple(shape[3:]), data, stream.value)

    def cuPointerGetAttributes(self, count, attributes, answers, pointer):
        found = (x for start, x in list(self.homes.items()) if 0 <= pointer.value - start < x[0])
        size, context, ordinal = next(found, (0, 0, 0))
        values = {
            1: ctypes.c_uint64(context),
            2: ctypes.c_uint(2 * bool(size)),
            9: ctypes.c_int(ordinal),
        }
        for i in range(count):
            value = values[attributes[i]]
            ctypes.memmove(answers[i], ctypes.byref(value), ctypes.sizeof(value))
        return 0

    def cuEventCreate(self, event, flags):
        event._obj.value = 10 * next(self._handles) + self.current
        return 0

    def cuEventRecord(self, event, stream):
        assert event.value % 10 == self.current
        self.events[event.value] = self.streams[stream.value], len(self.streams[stream.value].work)
        return 0

    def cuEventQuery(self, event):
        stream, position = self.events[event.value]
        return 0 if stream.done >= position else 600

    def cuStreamWaitEvent(self, stream, event, flags):
        recorded, position = self.events[event.value]
        self.queue(lambda: recorded.run(position), stream.value)
        return 0
