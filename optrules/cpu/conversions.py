"""16-bit floats as LLVM instructions on integers, which every processor can vectorize."""

from collections.abc import Callable

from llvmlite import ir

from optrules.cpu.operations import TYPES, Operations
from optrules.graph.bfloat16 import LARGEST, MIX, NAN, SPREAD

_HALF, _BITS, _FLOAT = TYPES["int16"], TYPES["int32"], TYPES["float32"]


def _from_bfloat16(builder: ir.IRBuilder, spread: ir.Value, half: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(half, _BITS), _BITS(16)), _FLOAT)


def _from_float16(builder: ir.IRBuilder, spread: ir.Value, half: ir.Value) -> ir.Value:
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
    builder: ir.IRBuilder, spread: ir.Value, value: ir.Value, count: ir.Value, salt: ir.Value
) -> ir.Value:
    noise = _noise(builder, spread, count, salt, 16)
    fits = builder.fcmp_ordered("<", Operations(builder, "float32")("abs", value), _FLOAT(LARGEST))
    is_nan = builder.fcmp_unordered("uno", value, value)
    bits = builder.select(is_nan, _BITS(NAN << 16), builder.bitcast(value, _BITS))
    rounded = builder.add(bits, builder.select(fits, noise, _BITS(0)))
    return builder.trunc(builder.lshr(rounded, _BITS(16)), _HALF)


def _to_float16(
    builder: ir.IRBuilder, spread: ir.Value, value: ir.Value, count: ir.Value, salt: ir.Value
) -> ir.Value:
    noise, bits = _noise(builder, spread, count, salt, 13), builder.bitcast(value, _BITS)
    size, floats = builder.and_(bits, _BITS(2**31 - 1)), Operations(builder, "float32")
    normal = builder.sub(builder.lshr(builder.add(size, noise), _BITS(13)), _BITS(112 << 10))
    normal = Operations(builder, "int32")("minimum", normal, _BITS(0x7C00))
    # Below 2^-14, the steps between values are all 2^-24.
    scaled = floats.cast(builder.fmul(floats("abs", value), _FLOAT(2**37)), "int32")
    tiny = builder.lshr(builder.add(scaled, noise), _BITS(13))
    half = builder.select(builder.icmp_signed("<", size, _BITS(113 << 23)), tiny, normal)
    half = builder.select(floats("isnan", value), _BITS(0x7E00), half)
    return builder.trunc(builder.or_(half, builder.lshr(builder.xor(bits, size), _BITS(16))), _HALF)


def spread_of(builder: ir.IRBuilder, position: ir.Value) -> ir.Value:
    """What an element's position adds to the key of its noise."""
    return builder.mul(builder.trunc(position, _BITS), _BITS(SPREAD))


def _mixed(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.mul(builder.xor(x, builder.lshr(x, _BITS(15))), _BITS(MIX))


def noise_key(builder: ir.IRBuilder, count: ir.Value, salt: ir.Value) -> ir.Value:
    return _mixed(builder, _mixed(builder, builder.add(builder.mul(count, _BITS(SPREAD)), salt)))


def _noise(
    builder: ir.IRBuilder, spread: ir.Value, count: ir.Value, salt: ir.Value, bits: int
) -> ir.Value:
    hashed = _mixed(builder, builder.add(spread, noise_key(builder, count, salt)))
    return builder.lshr(hashed, _BITS(32 - bits))


CONVERSIONS: dict[str, Callable[..., ir.Value]] = {
    "from_bfloat16": _from_bfloat16,
    "from_float16": _from_float16,
    "to_bfloat16": _to_bfloat16,
    "to_float16": _to_float16,
}
