"""Machine-level operations that Numba's Python subset lacks. Addresses are plain int64."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

WORD = ir.IntType(64)
ADDRESS = ir.IntType(8).as_pointer()

Values = Sequence[ir.Value]
# An intrinsic is given Numba's types. It returns its signature, and what emits its instructions.
Typed = tuple[Signature, Callable[..., ir.Value | None]]


@intrinsic
def pointer(typing: Context, address: Type, item: types.NumberClass) -> Typed:
    """A pointer to values of a Numba scalar type."""
    result = types.CPointer(item.dtype)

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, item), emit


@intrinsic
def record(typing: Context, address: Type, dtype: types.DType, index: Type) -> Typed:
    """A view of one row of the structured array at an address."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        row = builder.add(args[0], builder.mul(args[2], WORD(dtype.dtype.size)))
        return builder.inttoptr(row, context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, dtype, types.int64), emit


@intrinsic
def stack_words(typing: Context, count: Type) -> Typed:
    """The address of room for `count` int64s, which lasts until the function returns."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        return builder.ptrtoint(builder.alloca(WORD, args[0]), WORD)

    return types.int64(types.int64), emit


@intrinsic
def copy_bytes(typing: Context, target: Type, source: Type, count: Type) -> Typed:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> None:
        target, source = (builder.inttoptr(address, ADDRESS) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def call(typing: Context, function: Type, first: Type, second: Type) -> Typed:
    """Call the `void(int64, int64)` C function at an address."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> None:
        kind = ir.FunctionType(ir.VoidType(), [WORD, WORD]).as_pointer()
        builder.call(builder.inttoptr(args[0], kind), args[1:])

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def call_for_word(typing: Context, function: Type, first: Type, second: Type) -> Typed:
    """Call the `int64(int64, int64)` C function at an address."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        kind = ir.FunctionType(WORD, [WORD, WORD]).as_pointer()
        return builder.call(builder.inttoptr(args[0], kind), args[1:])

    return types.int64(types.int64, types.int64, types.int64), emit


@intrinsic
def call_python(typing: Context, function: Type, first: Type, second: Type) -> Typed:
    """Call the Python object at an address with two ints. If it raises, that stays set.

    Returns whether it raised.
    """

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        python = context.get_python_api(builder)
        numbers = [python.long_from_longlong(number) for number in args[1:]]
        result = python.call_function_objargs(builder.inttoptr(args[0], python.pyobj), numbers)
        for reference in (result, *numbers):
            python.decref(reference)
        return cgutils.is_null(builder, result)

    return types.boolean(types.int64, types.int64, types.int64), emit


@intrinsic
def fetch_add(typing: Context, address: Type, amount: Type) -> Typed:
    """Add to the int64 at an address atomically, and return what it held."""
    return _atomic("add")


@intrinsic
def exchange(typing: Context, address: Type, value: Type) -> Typed:
    """Replace the int64 at an address atomically, and return what it held."""
    return _atomic("xchg")


def _atomic(operation: str) -> Typed:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        word = builder.inttoptr(args[0], WORD.as_pointer())
        return builder.atomic_rmw(operation, word, args[1], "seq_cst")

    return types.int64(types.int64, types.int64), emit
