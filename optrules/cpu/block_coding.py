"""LLVM instructions that decode and encode a block of 8-bit floats, as graph/blocks.py has it."""

from functools import cache, partial
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from optrules.cpu.machine_code import address_of
from optrules.cpu.operations import TYPES, WORD
from optrules.graph.bfloat16 import SPREAD
from optrules.graph.blocks import BLOCK, CUT, TOP_LEVEL

_BYTE, _HEADER, _BITS = TYPES["int8"], TYPES["int16"], TYPES["int32"]
# LLVM cuts these into the vectors that the processor has.
_CODES, _INTS = (ir.VectorType(x, BLOCK) for x in (_BYTE, _BITS))
_FLOATS = ir.VectorType(TYPES["float32"], BLOCK)
_PART = 32
_ENDS = ir.FunctionType(ir.VoidType(), [WORD, WORD, _BITS, _BITS, _BITS])


class CodedBlock(NamedTuple):
    """The addresses of its parts."""

    codes: ir.Value
    header: ir.Value
    floats: ir.Value


class BlockBuilder(ir.IRBuilder):
    """Has the operations on vectors that the work on a block needs."""

    def each(self, value: ir.Value | int, kind: ir.VectorType = _INTS) -> ir.Value:
        if isinstance(value, int):
            return kind([value] * kind.count)
        first = self.insert_element(kind(None), value, _BITS(0))
        return self.shuffle_vector(first, first, ir.VectorType(_BITS, kind.count)(None))

    def noise(self, key: ir.Value, positions: range) -> ir.Value:
        kind = ir.VectorType(_BITS, len(positions))
        spread = self.add(self.each(key, kind), kind([i * SPREAD % 2**32 for i in positions]))
        return self.lshr(spread, self.each(32 - CUT, kind))

    def at(self, address: ir.Value, kind: ir.Type, index: int = 0) -> ir.Value:
        return self.gep(self.inttoptr(address, kind.as_pointer()), [WORD(index)])

    def intrinsic(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        first = args[0].type
        suffix = f"v{first.count}{first.element}" if isinstance(first, ir.VectorType) else first
        kind = ir.FunctionType(result, [x.type for x in args])
        return self.call(
            cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}.{suffix}"), args
        )


def decode(build: BlockBuilder, block: CodedBlock) -> None:
    codes, header, floats = block
    # Only a float's upper 16 bits are ever set, so the work is on twice as many at a time.
    bytes_, shorts, ints = (ir.VectorType(x, _PART) for x in (_BYTE, _HEADER, _BITS))
    short, head = partial(build.each, kind=shorts), build.load(build.at(header, _HEADER), align=1)
    is_signed, scale = build.trunc(head, TYPES["bool"]), short(build.lshr(head, _HEADER(1)))
    # Extending a code's sign puts it just above the level, where a float has it.
    kept = short(build.select(is_signed, _HEADER(0x87F), _HEADER(255)))
    for i in range(BLOCK // _PART):
        held = build.and_(build.sext(build.load(build.at(codes, bytes_, i), align=1), shorts), kept)
        is_zero = build.icmp_signed("==", held, short(0))
        upper = build.shl(build.add(held, build.select(is_zero, short(0), scale)), short(CUT - 16))
        bits = build.shl(build.zext(upper, ints), build.each(16, ints))
        build.store(bits, build.at(floats, ints, i), align=4)


def encode(build: BlockBuilder, block: CodedBlock, key: ir.Value) -> None:
    """`key` is that of the block's noise."""
    codes, header, floats = block
    call = build.intrinsic
    # The largest as an unsigned number is the most negative entry, if there is one.
    highest, most_negative = _extremes(build, floats)
    is_signed = build.icmp_unsigned(">", most_negative, _BITS(2**31))
    largest = call("smax", _BITS, highest, build.and_(most_negative, _BITS(2**31 - 1)))
    largest = call("smin", _BITS, largest, _BITS(TOP_LEVEL << CUT))
    top = build.lshr(build.add(largest, _BITS(2**CUT - 1)), _BITS(CUT))
    levels = build.select(is_signed, _BITS(127), _BITS(255))
    scale = call("smax", _BITS, build.sub(top, levels), _BITS(0))
    signs = build.zext(is_signed, _BITS)
    head = build.trunc(build.add(build.add(scale, scale), signs), _HEADER)
    build.store(head, build.at(header, _HEADER), align=1)

    # Most blocks have no entry at either end of their range, and then need no tests.
    lowest = _encode_plainly(build, codes, floats, key, scale)
    is_low = build.icmp_signed("<", lowest, _HEADER(2))
    is_high = build.icmp_signed("==", largest, _BITS(TOP_LEVEL << CUT))
    with build.if_then(build.or_(is_low, is_high), likely=False):
        ends = build.inttoptr(WORD(_compiled_ends()), _ENDS.as_pointer())
        build.call(ends, [codes, floats, key, scale, signs])


def _extremes(build: BlockBuilder, floats: ir.Value) -> list[ir.Value]:
    """The largest bits as a signed and as an unsigned number, in one pass that fits registers."""
    kinds, ints = ("smax", "umax"), ir.VectorType(_BITS, 16)
    found = [build.load(build.at(floats, ints), align=4)] * 2
    for i in range(1, BLOCK // 16):
        bits = build.load(build.at(floats, ints, i), align=4)
        found = [build.intrinsic(kind, ints, x, bits) for kind, x in zip(kinds, found, strict=True)]
    return [
        build.intrinsic(f"vector.reduce.{kind}", _BITS, x)
        for kind, x in zip(kinds, found, strict=True)
    ]


def _encode_plainly(
    build: BlockBuilder, codes: ir.Value, floats: ir.Value, key: ir.Value, scale: ir.Value
) -> ir.Value:
    """In parts that fit AVX2's registers. Returns the lowest code, without its sign."""
    bytes_, shorts, ints = (ir.VectorType(x, _PART) for x in (_BYTE, _HEADER, _BITS))
    short = partial(build.each, kind=shorts)
    lowest = short(255)
    for i in range(BLOCK // _PART):
        bits = build.load(build.at(floats, ints, i), align=4)
        rounded = build.add(bits, build.noise(key, range(i * _PART, (i + 1) * _PART)))
        levels = build.trunc(build.lshr(rounded, build.each(CUT, ints)), shorts)
        sizes = build.sub(build.and_(levels, short(0x7FF)), short(build.trunc(scale, _HEADER)))
        signed = build.or_(sizes, build.and_(build.lshr(levels, short(4)), short(128)))
        build.store(build.trunc(signed, bytes_), build.at(codes, bytes_, i), align=1)
        lowest = build.intrinsic("smin", shorts, lowest, sizes)
    return build.intrinsic("vector.reduce.smin", _HEADER, lowest)


@cache
def _compiled_ends() -> int:
    """It is seldom called, so all kernels share it."""
    function = ir.Function(ir.Module(), _ENDS, "optrules_encode_ends")
    _encode_ends(build := BlockBuilder(function.append_basic_block()), *function.args)
    build.ret_void()
    return address_of(function)


def _encode_ends(build: BlockBuilder, *values: ir.Value) -> None:
    """For a block with entries that are too small or too large for any level."""
    each, call, (codes, floats, key, scale, signs) = build.each, build.intrinsic, values
    bits, noise = build.load(build.at(floats, _INTS), align=4), build.noise(key, range(BLOCK))
    codes, is_signed = build.at(codes, _CODES), cgutils.is_true(build, signs)
    sizes = call("smin", _INTS, build.and_(bits, each(2**31 - 1)), each(TOP_LEVEL << CUT))
    rounded = build.sub(build.lshr(build.add(sizes, noise), each(CUT)), each(scale))
    with build.if_else(is_signed) as (signed, unsigned):
        with signed:
            lowest = build.shl(build.add(scale, _BITS(1)), _BITS(CUT))
            unit = ir.Constant(_FLOATS, [2.0**-CUT] * BLOCK)
            share = build.fmul(build.sitofp(noise, _FLOATS), unit)
            chance = build.fmul(share, build.bitcast(each(lowest), _FLOATS))
            least = build.icmp_signed(">", sizes, build.bitcast(chance, _INTS))
            is_low = build.icmp_signed("<", sizes, each(lowest))
            found = build.select(is_low, build.zext(least, _INTS), rounded)
            sign = build.and_(build.lshr(bits, each(24)), each(128))
            found = build.select(
                build.icmp_signed(">", found, each(0)), build.or_(found, sign), found
            )
            build.store(build.trunc(found, _CODES), codes, align=1)
        with unsigned:
            found = call("smax", _INTS, rounded, call("smin", _INTS, sizes, each(1)))
            build.store(build.trunc(found, _CODES), codes, align=1)
