"""Compiles CUDA source with NVRTC, which needs no GPU, and caches the result on disk."""

import ctypes
import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytensor

# Without fused multiply-adds, a value that two stages both compute has the same bits in each.
_OPTIONS = ["-std=c++17", "-fmad=false", "-default-device", "-DINFINITY=__int_as_float(0x7f800000)"]


class Compilation(NamedTuple):
    """`code` is machine code for a target such as sm_90, and PTX for one such as compute_90."""

    code: bytes
    log: str


def cubin(source: str, target: str) -> bytes:
    key = hashlib.sha256(repr((source, target, _OPTIONS, version())).encode()).hexdigest()
    path = Path(pytensor.config.base_compiledir) / "optrules-cuda" / f"{key}.cubin"
    with suppress(OSError):
        return path.read_bytes()
    code = compiled_by_nvrtc(source, target).code
    # A rename, so that ranks which start together never read half a file. A cache may fail.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(code)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(path)
    return code


def compiled_by_nvrtc(source: str, target: str, *more_options: str) -> Compilation:
    library, program = _library(), ctypes.c_void_p()
    options = [x.encode() for x in (*_OPTIONS, f"-arch={target}", *more_options)]

    def result(kind: str) -> bytes:
        size = ctypes.c_size_t()
        _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
        _call(f"nvrtcGet{kind}", program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"step.cu", 0, None, None)
    try:
        listed = (ctypes.c_char_p * len(options))(*options)
        status = library.nvrtcCompileProgram(program, len(options), listed)
        log = result("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC {version()} cannot compile the kernels for {target}: {log}")
        return Compilation(result("CUBIN" if target.startswith("sm_") else "PTX"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@cache
def targets() -> list[str]:
    """Each release compiles for only some generations of card."""
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count := ctypes.c_int()))
    _call("nvrtcGetSupportedArchs", numbers := (ctypes.c_int * count.value)())
    return [f"sm_{x}" for x in numbers]


@cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except DynamicLibNotFoundError as error:
        raise ImportError(
            "The CUDA kernels need NVRTC. Run pip install nvidia-cuda-nvrtc, or with a driver "
            "older than 580, pip install nvidia-cuda-nvrtc-cu12."
        ) from error


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        raise RuntimeError(f"{name} failed with NVRTC error {status}.")
