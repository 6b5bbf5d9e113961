"""What native code can do beyond arithmetic. Addresses are plain integers."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from optrules.cpu.native import Pointee, Primitive
from optrules.cpu.operations import WORD

INT8, INT32, INT64 = map(np.dtype, ("int8", "int32", "int64"))
CACHE_LINE = 64


@Primitive
def pointer(build: ir.IRBuilder, address: ir.Value, item: np.dtype) -> Pointee:
    return Pointee(address, item)


@Primitive
def record(build: ir.IRBuilder, address: ir.Value, dtype: np.dtype, index: ir.Value) -> Pointee:
    """One row of the structured array at an address."""
    return Pointee(build.add(address, build.mul(index, WORD(dtype.itemsize))), dtype)


@Primitive
def stack_words(build: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """The address of room for `count` int64s, which lasts until the function returns."""
    return build.ptrtoint(build.alloca(WORD, count), WORD)


@Primitive
def smaller(build: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return build.select(build.icmp_signed("<", first, second), first, second)


@Primitive
def fetch_add(build: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    """Add to the int64 at an address atomically, and return what it held."""
    return build.atomic_rmw("add", build.inttoptr(address, WORD.as_pointer()), amount, "seq_cst")


@Primitive
def exchange(build: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    """Replace the int64 at an address atomically, and return what it held."""
    return build.atomic_rmw("xchg", build.inttoptr(address, WORD.as_pointer()), value, "seq_cst")


@Primitive
def prefetch(build: ir.IRBuilder, address: ir.Value, size: ir.Value) -> ir.Value:
    """Ask for a constant number of bytes to be cached. Any address will do."""
    byte, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [byte, flag, flag, flag])
    function = cgutils.get_or_insert_function(build.module, kind, "llvm.prefetch.p0")
    for offset in range(0, size.constant, CACHE_LINE):
        line = build.inttoptr(build.add(address, WORD(offset)), byte)
        build.call(function, [line, flag(0), flag(3), flag(1)])  # To read, into L1, as data.
    return address


@Primitive
def call(build: ir.IRBuilder, function: ir.Value, *args: ir.Value, bits: int = 64) -> ir.Value:
    """Call the C function at an address. If it returns nothing, the result is arbitrary."""
    kind = ir.FunctionType(ir.IntType(bits), [WORD] * len(args))
    return build.sext(build.call(build.inttoptr(function, kind.as_pointer()), args), WORD)


def word(address: int, index: int) -> int:
    return pointer(address, INT64)[index]


def mixed(hashed: int, value: int) -> int:
    """A hash of one more value."""
    return hashed * 0x5851F42D4C957F2D + value


def c_function(function: Any, bits: int = 64) -> Primitive:
    """From ctypes. It must take only integers and addresses, and return one of so many bits."""
    address = WORD(ctypes.cast(function, ctypes.c_void_p).value)
    return Primitive(lambda build, *args: call.emit(build, address, *args, bits=bits))
