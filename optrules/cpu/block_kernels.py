"""Decodes and encodes blocks of 8-bit floats, as graph/blocks.py defines them, a block at a time.

Each function takes a table of addresses and a number of blocks. The table has the codes, their
headers and the floats. For encoding, it goes on with the step count, the salt, the first entry's
position, and memory to prefetch.
"""

from collections.abc import Callable
from functools import cache, partial

from llvmlite import ir
from numba.core import cgutils

from optrules.cpu.conversions import noise_key, spread_of
from optrules.cpu.machine_code import address_of
from optrules.cpu.operations import TYPES, WORD
from optrules.cpu.primitives import prefetch
from optrules.graph.bfloat16 import SPREAD
from optrules.graph.blocks import BLOCK, CUT, TOP_LEVEL

_BYTE, _HEADER, _BITS = TYPES["int8"], TYPES["int16"], TYPES["int32"]
# LLVM cuts these into the vectors that the processor has.
_CODES, _SHORTS, _INTS = (ir.VectorType(x, BLOCK) for x in (_BYTE, _HEADER, _BITS))
_FLOATS = ir.VectorType(TYPES["float32"], BLOCK)
_PART = 32


class _BlockBuilder(ir.IRBuilder):
    """Builds the work on one block."""

    def each(self, value: ir.Value | int, kind: ir.VectorType = _INTS) -> ir.Value:
        if isinstance(value, int):
            return kind([value] * kind.count)
        first = self.insert_element(kind(None), value, _BITS(0))
        return self.shuffle_vector(first, first, ir.VectorType(_BITS, kind.count)(None))

    def noise(self, key: ir.Value, positions: range) -> ir.Value:
        kind = ir.VectorType(_BITS, len(positions))
        spread = self.add(self.each(key, kind), kind([i * SPREAD % 2**32 for i in positions]))
        return self.lshr(spread, self.each(32 - CUT, kind))

    def call_apart(self, body: Callable[..., None], *args: ir.Value) -> None:
        """As a function of its own, so that the caller keeps no vectors for it."""
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in args])
        function = ir.Function(self.module, kind, body.__name__)
        function.linkage = "internal"
        function.attributes.add("noinline")
        body(build := _BlockBuilder(function.append_basic_block()), *function.args)
        build.ret_void()
        self.call(function, args)

    def intrinsic(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        first = args[0].type
        suffix = f"v{first.count}{first.element}" if isinstance(first, ir.VectorType) else first
        kind = ir.FunctionType(result, [x.type for x in args])
        return self.call(
            cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}.{suffix}"), args
        )


@cache
def compiled_decoder() -> int:
    return _compiled("optrules_decode", _decode)


@cache
def compiled_encoder() -> int:
    return _compiled("optrules_encode", _encode)


def _compiled(name: str, body: Callable[..., None]) -> int:
    kind = ir.FunctionType(ir.VoidType(), [WORD.as_pointer(), WORD])
    function = ir.Function(ir.Module(name), kind, name)
    build, (table, blocks) = _BlockBuilder(function.append_basic_block()), function.args
    words = [build.load(build.gep(table, [WORD(i)])) for i in range(7)]
    arrays = [
        build.inttoptr(x, each.as_pointer())
        for x, each in zip(words, (_CODES, _HEADER, _INTS), strict=False)
    ]
    key = None
    if body is _encode:
        seeds = (build.load(build.inttoptr(x, _BITS.as_pointer())) for x in words[3:5])
        key = noise_key(build, *seeds)
    with cgutils.for_range(build, blocks, intp=WORD) as loop:
        places = [build.gep(x, [loop.index]) for x in arrays]
        if body is _encode:
            ahead = build.add(words[6], build.mul(loop.index, WORD(4 * BLOCK)))
            prefetch.emit(build, ahead, WORD(4 * BLOCK))
        else:
            ahead = build.add(build.ptrtoint(places[0], WORD), WORD(16 * BLOCK))
            prefetch.emit(build, ahead, WORD(BLOCK))
        position = build.add(words[5], build.mul(loop.index, WORD(BLOCK)))
        body(build, *places, key and build.add(spread_of(build, position), key))
    build.ret_void()
    return address_of(function)


def _decode(
    build: _BlockBuilder, codes: ir.Value, header: ir.Value, floats: ir.Value, _: None
) -> None:
    # Only a float's upper 16 bits are ever set, so the work is on twice as many at a time.
    short, head = partial(build.each, kind=_SHORTS), build.load(header, align=1)
    is_signed, scale = build.trunc(head, TYPES["bool"]), short(build.lshr(head, _HEADER(1)))
    # Extending a code's sign puts it just above the level, where a float has it.
    kept = short(build.select(is_signed, _HEADER(0x87F), _HEADER(255)))
    held = build.and_(build.sext(build.load(codes, align=1), _SHORTS), kept)
    levels = build.add(held, build.select(build.icmp_signed("==", held, short(0)), short(0), scale))
    upper = build.shl(levels, short(CUT - 16))
    build.store(build.shl(build.zext(upper, _INTS), build.each(16)), floats, align=4)


def _encode(
    build: _BlockBuilder, codes: ir.Value, header: ir.Value, floats: ir.Value, key: ir.Value
) -> None:
    call, bits = build.intrinsic, build.load(floats, align=4)
    # The largest as an unsigned number is the most negative entry, if there is one.
    highest, most_negative = (call(f"vector.reduce.{x}", _BITS, bits) for x in ("smax", "umax"))
    is_signed = build.icmp_unsigned(">", most_negative, _BITS(2**31))
    largest = call("smax", _BITS, highest, build.and_(most_negative, _BITS(2**31 - 1)))
    largest = call("smin", _BITS, largest, _BITS(TOP_LEVEL << CUT))
    top = build.lshr(build.add(largest, _BITS(2**CUT - 1)), _BITS(CUT))
    scale = call(
        "smax", _BITS, build.sub(top, build.select(is_signed, _BITS(127), _BITS(255))), _BITS(0)
    )
    head = build.add(build.add(scale, scale), build.zext(is_signed, _BITS))
    build.store(build.trunc(head, _HEADER), header, align=1)

    # Most blocks have no entry at either end of their range, and then need no tests.
    lowest = _encode_plainly(build, codes, floats, key, scale)
    is_low = build.icmp_signed("<", lowest, _HEADER(2))
    is_high = build.icmp_signed("==", largest, _BITS(TOP_LEVEL << CUT))
    with build.if_then(build.or_(is_low, is_high), likely=False):
        build.call_apart(_encode_ends, codes, floats, key, scale, is_signed)


def _encode_plainly(build: _BlockBuilder, *values: ir.Value) -> ir.Value:
    """In parts that fit AVX2's registers. Returns the lowest code, without its sign."""
    codes, floats, key, scale = values
    bytes_, shorts, ints = (ir.VectorType(x, _PART) for x in (_BYTE, _HEADER, _BITS))
    codes, floats = (
        build.bitcast(codes, bytes_.as_pointer()),
        build.bitcast(floats, ints.as_pointer()),
    )
    short = partial(build.each, kind=shorts)
    lowest = short(255)
    for i in range(BLOCK // _PART):
        bits = build.load(build.gep(floats, [WORD(i)]), align=4)
        rounded = build.add(bits, build.noise(key, range(i * _PART, (i + 1) * _PART)))
        levels = build.trunc(build.lshr(rounded, build.each(CUT, ints)), shorts)
        found = build.sub(build.and_(levels, short(0x7FF)), short(build.trunc(scale, _HEADER)))
        lowest = build.intrinsic("smin", shorts, lowest, found)
        found = build.or_(found, build.and_(build.lshr(levels, short(4)), short(128)))
        build.store(build.trunc(found, bytes_), build.gep(codes, [WORD(i)]), align=1)
    return build.intrinsic("vector.reduce.smin", _HEADER, lowest)


def _encode_ends(build: _BlockBuilder, codes: ir.Value, *values: ir.Value) -> None:
    """For a block with entries that are too small or too large for any level."""
    each, call, (floats, key, scale, is_signed) = build.each, build.intrinsic, values
    bits, noise = build.load(floats, align=4), build.noise(key, range(BLOCK))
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
