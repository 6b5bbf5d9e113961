"""Runs a kernel on 8-bit blocks: it decodes one, steps its floats, and encodes it.

Block by block, the processor can overlap that work with the kernel's divisions and with memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from optrules.cpu.block_coding import BlockBuilder, CodedBlock, decode, encode
from optrules.cpu.conversions import noise_key, spread_of
from optrules.cpu.operations import TYPES, WORD, Operations
from optrules.cpu.primitives import CACHE_LINE, prefetch
from optrules.cpu.spans import Span
from optrules.graph.blocks import BLOCK

_SEEDS = ("int32", "int32", "int8")  # As in `plan.stages.Encoded`.
_AHEAD = 1024  # Bytes.


class Coding(NamedTuple):
    """The operands that memory holds as blocks. A kernel is given the address of their first."""

    operands: tuple[int, ...]
    decoded: tuple[int, ...]
    encoded: tuple[int, ...]

    @property
    def words(self) -> int:
        """For the addresses of the seeds, and then an aligned block of floats for each operand."""
        return len(_SEEDS) * len(self.encoded) + (4 * BLOCK * len(self.operands) + CACHE_LINE) // 8


@contextmanager
def block_by_block(span: Span, coding: Coding, size: ir.Value, table: ir.Value) -> Iterator[Span]:
    """Yields the part of the span that lies in one block, with floats in place of the codes.

    `table` has `coding.words`. If the span ends within a block, its floats wait there for the next.
    So a task must start with a block, and give its spans in order.
    """
    builder, integers = span.builder, Operations(span.builder, "int64")
    seeds = [_seeds(builder, table, i) for i in range(len(coding.encoded))]
    room = builder.ptrtoint(builder.gep(table, [WORD(len(_SEEDS) * len(seeds))]), WORD)
    room, padded = _rounded_up(builder, room, CACHE_LINE), _rounded_up(builder, size, BLOCK)
    first, end = builder.and_(span.position, WORD(-BLOCK)), builder.add(span.position, span.length)

    with cgutils.for_range_slice(builder, first, end, WORD(BLOCK), WORD) as (position, _):
        following = builder.add(position, WORD(BLOCK))
        start = integers("maximum", position, span.position)
        stop = integers("minimum", following, end)
        part = span.part(builder.sub(start, span.position), builder.sub(stop, start))
        header, blocks = builder.add(padded, builder.udiv(position, WORD(BLOCK // 2))), {}
        for i, j in enumerate(coding.operands):
            array = builder.ptrtoint(span.pointers[j], WORD)
            floats = builder.add(room, WORD(4 * BLOCK * i))
            blocks[j] = CodedBlock(builder.add(array, position), builder.add(array, header), floats)
            pointer = builder.inttoptr(floats, span.pointers[j].type)
            part.pointers[j] = builder.gep(pointer, [builder.sub(start, position)])

        with builder.if_then(builder.icmp_signed("==", start, position)):
            for j in coding.decoded:
                prefetch.emit(builder, builder.add(blocks[j].codes, WORD(_AHEAD)), WORD(BLOCK))
                prefetch.emit(builder, builder.add(blocks[j].header, WORD(CACHE_LINE)), WORD(1))
                decode(builder, blocks[j])
        yield part

        is_full, is_last = (builder.icmp_signed("==", stop, x) for x in (following, size))
        with builder.if_then(is_last, likely=False):
            padding = builder.mul(builder.sub(following, stop), WORD(4))
            for j in coding.encoded:
                cgutils.memset(builder, builder.gep(part.pointers[j], [part.length]), padding, 0)
        for j, (key, is_due) in zip(coding.encoded, seeds, strict=True):
            with builder.if_then(builder.and_(is_due, builder.or_(is_full, is_last))):
                encode(builder, blocks[j], builder.add(key, spread_of(builder, position)))


def _seeds(builder: BlockBuilder, table: ir.Value, index: int) -> tuple[ir.Value, ir.Value]:
    """The key of an encoded operand's noise, and whether it is to be written."""
    values = []
    for i, dtype in enumerate(_SEEDS, len(_SEEDS) * index):
        address = builder.load(builder.gep(table, [WORD(i)]))
        values.append(builder.load(builder.at(address, TYPES[dtype])))
    step, salt, when = values
    return noise_key(builder, step, salt), cgutils.is_true(builder, when)


def _rounded_up(builder: ir.IRBuilder, x: ir.Value, unit: int) -> ir.Value:
    return builder.and_(builder.add(x, WORD(unit - 1)), WORD(-unit))
