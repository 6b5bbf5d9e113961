"""16-bit floats as LLVM instructions on integers, which every processor can vectorize."""

from collections.abc import Callable

from llvmlite import ir

from optrules.cpu.operations import TYPES, Operations
from optrules.graph.bfloat16 import LARGEST, MIX, NAN, SPREAD

_HALF, _BITS, _FLOAT = TYPES["int16"], TYPES["int32"], TYPES["float32"]


def _from_bfloat16(builder: ir.IRBuilder, position: ir.Value, half: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(half, _BITS), _BITS(16)), _FLOAT)


def _from_float16(builder: ir.IRBuilder, position: ir.Value, half: ir.Value) -> ir.Value:
    bits = builder.zext(half, _BITS)
    size = builder.and_(bits, _BITS(0x7FFF))
    # The exponent's bias grows from 15 to 127, and its top value from 31 to 255.
    shift = builder.select(builder.icmp_signed("<", size, _BITS(0x7C00)), _BITS(112), _BITS(224))
    normal = builder.add(builder.shl(size, _BITS(13)), builder.shl(shift, _BITS(23)))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, _FLOAT), _FLOAT(2**-24)), _BITS)
    wide = builder.select(builder.icmp_signed("<", size, _BITS(0x400)), tiny, normal)
    sign = builder.shl(builder.xor(bits, size), _BITS(16))
    return builder.bitcast(builder.or_(wide, sign), _FLOAT)


def _to_bfloat16(
    builder: ir.IRBuilder, position: ir.Value, value: ir.Value, count: ir.Value, salt: ir.Value
) -> ir.Value:
    def spread(x: ir.Value, offset: ir.Value) -> ir.Value:
        return builder.add(builder.mul(x, _BITS(SPREAD)), offset)

    def mixed(x: ir.Value) -> ir.Value:
        return builder.mul(builder.xor(x, builder.lshr(x, _BITS(15))), _BITS(MIX))

    key = mixed(mixed(spread(count, salt)))
    noise = builder.lshr(mixed(spread(builder.trunc(position, _BITS), key)), _BITS(16))
    fits = builder.fcmp_ordered("<", Operations(builder, "float32")("abs", value), _FLOAT(LARGEST))
    bits = builder.bitcast(value, _BITS)
    kept = builder.lshr(builder.select(fits, builder.add(bits, noise), bits), _BITS(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _BITS(NAN), kept), _HALF)


CONVERSIONS: dict[str, Callable[..., ir.Value]] = {
    "from_bfloat16": _from_bfloat16,
    "from_float16": _from_float16,
    "to_bfloat16": _to_bfloat16,
}
