"""Consecutive elements of a loop, as LLVM values."""

from typing import NamedTuple

from llvmlite import ir

from optrules.cpu.block_coding import BlockBuilder
from optrules.cpu.operations import WORD


class Span(NamedTuple):
    """Each pointer is at the first element, and advances by its number in `moving`."""

    builder: BlockBuilder
    moving: tuple[int, ...]
    pointers: list[ir.Value]
    position: ir.Value
    length: ir.Value

    def part(self, start: ir.Value, length: ir.Value) -> "Span":
        builder, steps = self.builder, zip(self.pointers, self.moving, strict=True)
        pointers = [builder.gep(x, [builder.mul(start, WORD(step))]) for x, step in steps]
        return Span(builder, self.moving, pointers, builder.add(self.position, start), length)

    def rest(self, start: ir.Value) -> "Span":
        return self.part(start, self.builder.sub(self.length, start))

    def call(self, loop: ir.Function) -> None:
        with self.builder.if_then(self.builder.icmp_signed(">", self.length, WORD(0))):
            self.builder.call(loop, [*self.pointers, self.position, self.length])
