"""Compiles a kernel to a vectorized loop.

It writes LLVM instructions itself, which is several times faster than having Numba work out the
types of Python source.
"""

from collections.abc import Callable, Collection
from functools import cache
from itertools import count

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from optrules.cpu.block_coding import BlockBuilder
from optrules.cpu.blockwise import Coding, block_by_block
from optrules.cpu.conversions import CONVERSIONS, spread_of
from optrules.cpu.machine_code import address_of
from optrules.cpu.operations import TYPES, WORD, Operations
from optrules.cpu.primitives import prefetch
from optrules.cpu.spans import Span
from optrules.cpu.tables import HEAD
from optrules.plan.stages import Kernel, Output

_STORED = TYPES | {"bool": TYPES["int8"]}
_SIZES = {kind: np.dtype(name).itemsize for name, kind in _STORED.items()}
_STREAMS, _LEAST_PART = 4, 256
_AHEAD = 8  # Each strip of elements prefetches the one that is so many ahead.
_WIDEST = 32  # Bytes for each element. With more, so many prefetches at once stall the loop.
_numbers = count()


@cache
def compiled_kernel(kernel: Kernel, moving: tuple[int, ...], coding: Coding) -> int:
    """The address of `kernel(table, count)`, which does `count` > 0 consecutive elements.

    `moving` says how many elements each operand advances by. With 0, it stays on one value. The
    table has its `HEAD`, the operands' addresses, and then what `coding` needs.
    """
    name = f"optrules_kernel_{next(_numbers)}"
    kind = ir.FunctionType(ir.VoidType(), [WORD.as_pointer(), WORD])
    entry = ir.Function(ir.Module(name), kind, name)
    builder, (table, length) = BlockBuilder(entry.append_basic_block()), entry.args
    loop, end = _loop(entry.module, kernel, moving, streams=1), HEAD + len(moving)
    position, size, *addresses = (builder.load(builder.gep(table, [WORD(i)])) for i in range(end))
    pointers = [builder.inttoptr(x, arg.type) for x, arg in zip(addresses, loop.args, strict=False)]
    written = {x.operand for x in kernel.outputs}
    for j in (j for j, step in enumerate(moving) if not step and j not in written):
        # LLVM can tell that a copy never changes, and keeps it in a register from strip to strip.
        pointers[j] = cgutils.alloca_once_value(builder, builder.load(pointers[j]))
    span = Span(builder, moving, pointers, position, length)
    if coding.operands:
        with block_by_block(span, coding, size, builder.gep(table, [WORD(end)])) as part:
            _in_strips(part, kernel, loop, coding.operands)
    elif [x for x in moving if x] == [1] and not any(moving[x.operand] for x in kernel.outputs):
        _in_streams(span, kernel, loop)
    else:
        _in_strips(span, kernel, loop, ())
    builder.ret_void()
    return address_of(entry)


def _in_streams(span: Span, kernel: Kernel, loop: ir.Function) -> None:
    """One stream of reads cannot fill the memory bus, so a long one is read in several parts."""
    builder = span.builder
    part = builder.and_(builder.udiv(span.length, WORD(_STREAMS)), WORD(-_LEAST_PART))
    span.part(WORD(0), part).call(_loop(loop.module, kernel, span.moving, _STREAMS))
    span.rest(builder.mul(part, WORD(_STREAMS))).call(loop)


def _in_strips(span: Span, kernel: Kernel, loop: ir.Function, cached: Collection[int]) -> None:
    """It prefetches, since the processor's own prefetching stops at the end of each page."""
    builder, done = span.builder, WORD(0)
    fetched = [j for j, step in enumerate(span.moving) if step == 1 and j not in cached]
    widths = [_SIZES[span.pointers[j].type.pointee] for j in fetched]
    if 0 < sum(widths) <= _WIDEST and all(span.moving[x.operand] for x in kernel.outputs):
        strip = 64 if sum(widths) < _WIDEST // 2 else 32
        done = builder.and_(span.length, WORD(-strip))
        with cgutils.for_range_slice(builder, WORD(0), done, WORD(strip), WORD) as (start, _):
            ahead = span.rest(builder.add(start, WORD(_AHEAD * strip))).pointers
            for j, width in zip(fetched, widths, strict=True):
                prefetch.emit(builder, builder.ptrtoint(ahead[j], WORD), WORD(strip * width))
            span.part(start, WORD(strip)).call(loop)
    span.rest(done).call(loop)


def _loop(module: ir.Module, kernel: Kernel, moving: tuple[int, ...], streams: int) -> ir.Function:
    """A function that does `streams` consecutive runs of `size` elements, side by side."""
    dtypes = {args[0]: dtype for op, args, dtype in kernel.instructions if op == "load"}
    dtypes |= {output.operand: kernel.instructions[output.value].dtype for output in kernel.outputs}
    types = [_STORED[dtypes[j]].as_pointer() for j in range(len(moving))]
    kind = ir.FunctionType(ir.VoidType(), [*types, WORD, WORD])
    function = ir.Function(module, kind, f"loop{streams}")
    function.linkage = "internal"
    function.attributes.add("alwaysinline")  # So that a strip's length is a constant in it.
    *operands, position, size = function.args
    for operand in operands:
        operand.add_attribute("noalias")  # So that the loop always vectorizes.
    start, body, end = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(start)

    def place(j: int, index: ir.Value) -> ir.Value:
        if not moving[j]:
            return operands[j]
        offset = builder.mul(index, WORD(moving[j]), flags=("nsw",))
        return builder.gep(operands[j], [offset], inbounds=True)

    def load(j: int, index: ir.Value | None = None) -> ir.Value:
        stored = "int8" if dtypes[j] == "bool" else dtypes[j]
        return Operations(builder, stored).cast(builder.load(place(j, index)), dtypes[j])

    def store(j: int, value: ir.Value, index: ir.Value | None = None) -> None:
        value = builder.bitcast(value, TYPES[dtypes[j]])
        value = builder.zext(value, _STORED["bool"]) if dtypes[j] == "bool" else value
        builder.store(value, place(j, index))

    def fold(output: Output, total: ir.Value, value: ir.Value) -> ir.Value:
        dtype = _folded_as(kernel, output, moving)
        total, value = (builder.bitcast(x, TYPES[dtype]) for x in (total, value))
        return Operations(builder, dtype).fold(output.reduction or "", total, value)

    fixed = {j: load(j) for j in dtypes if not moving[j]}
    summed = [x for x in kernel.outputs if x.reduction and not moving[x.operand]]
    firsts = {
        x: builder.bitcast(fixed[x.operand], TYPES[_folded_as(kernel, x, moving)]) for x in summed
    }
    first_spread, stream_spread = (spread_of(builder, x) for x in (position, size))
    builder.branch(body)
    builder.position_at_end(body)
    # From the 64-bit index, each vector of `spread` would take nine instructions and not one.
    index, spread = builder.phi(WORD), builder.phi(first_spread.type)
    totals = {x: builder.phi(firsts[x].type) for x in summed}
    results: dict[Output, ir.Value] = {}
    for stream in range(streams):
        at = builder.add(index, builder.mul(size, WORD(stream)), flags=("nsw",))
        values = _computed(
            builder,
            kernel,
            builder.add(spread, builder.mul(stream_spread, spread.type(stream))),
            lambda j, at=at: fixed[j] if j in fixed else load(j, at),
        )
        for output in kernel.outputs:
            j, value = output.operand, values[output.value]
            if moving[j]:
                store(j, fold(output, load(j, at), value) if output.reduction else value, at)
            elif output.reduction:
                # The total comes last, so that a turn waits for only one operation of the last.
                results[output] = fold(output, results[output], value) if stream else value
            else:
                results[output] = value
    results |= {x: fold(x, totals[x], results[x]) for x in summed}
    following = builder.add(index, WORD(1), flags=("nsw",))
    for phi, first, later in [
        (index, WORD(0), following),
        (spread, first_spread, builder.add(spread, spread_of(builder, WORD(1)))),
        *((totals[x], firsts[x], results[x]) for x in summed),
    ]:
        phi.add_incoming(first, start)
        phi.add_incoming(later, body)
    builder.cbranch(builder.icmp_signed("<", following, size), body, end)

    builder.position_at_end(end)
    for output, value in results.items():
        store(output.operand, value)
    builder.ret_void()
    return function


def _computed(
    builder: ir.IRBuilder, kernel: Kernel, spread: ir.Value, load: Callable[..., ir.Value]
) -> list[ir.Value]:
    """The value of each instruction, for one element."""
    values: list[ir.Value] = []
    for op, args, dtype in kernel.instructions:
        if op == "load":
            values.append(load(args[0]))
            continue
        operations = Operations(builder, kernel.instructions[args[-1]].dtype)
        given = [values[arg] for arg in args]
        if op == "cast":
            values.append(operations.cast(given[0], dtype))
        elif op in CONVERSIONS:
            values.append(CONVERSIONS[op](builder, spread, *given))
        elif op == "sqr" and _is_widened(kernel, args[0]):
            # This square is exact, so fusing it with a sum changes no bit.
            values.append(builder.fmul(*given, *given, flags=("contract",)))
        else:
            values.append(operations(op, *given))
    return values


def _folded_as(kernel: Kernel, output: Output, moving: tuple[int, ...]) -> str:
    """Magnitudes order as their bits do, with NaN on top, and integers compare much faster."""
    op, _, dtype = kernel.instructions[output.value]
    is_peak = (output.reduction, op) == ("max", "abs") and not moving[output.operand]
    return dtype.replace("float", "int") if is_peak else dtype


def _is_widened(kernel: Kernel, value: int) -> bool:
    op, args, dtype = kernel.instructions[value]
    return (op, dtype) == ("cast", "float64") and kernel.instructions[args[0]].dtype == "float32"
