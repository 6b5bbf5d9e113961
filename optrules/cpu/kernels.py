"""Compiles a kernel to a vectorized loop.

It hands LLVM instructions straight to Numba's code generator, which is several times faster than
having Numba work out the types of Python source.
"""

from functools import cache
from itertools import count
from typing import Any

from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from optrules.cpu.intrinsics import WORD
from optrules.cpu.operations import TYPES, Operations
from optrules.plan.stages import Kernel

_STORED = TYPES | {"bool": TYPES["int8"]}
_numbers = count()
_libraries: list[Any] = []  # They own the code.


@cache
@global_compiler_lock
def compiled_kernel(kernel: Kernel, moving: tuple[bool, ...]) -> int:
    """The address of `kernel(addresses, count)`, which does `count` > 0 consecutive elements.

    `moving` says which operands advance with the element. The others stay on one value.
    """
    name = f"optrules_kernel_{next(_numbers)}"
    library = cpu_target.target_context.codegen().create_library(name)
    module = library.create_ir_module(name)
    loop = _loop(module, kernel, moving)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD.as_pointer(), WORD]), name)
    builder, (table, size) = ir.IRBuilder(entry.append_basic_block()), entry.args
    addresses = [builder.load(builder.gep(table, [WORD(j)])) for j in range(len(moving))]
    pointers = [builder.inttoptr(x, arg.type) for x, arg in zip(addresses, loop.args, strict=False)]
    builder.call(loop, [*pointers, size])
    builder.ret_void()
    library.add_ir_module(module)
    _libraries.append(library)
    return library.get_pointer_to_function(name)


def _loop(module: Any, kernel: Kernel, moving: tuple[bool, ...]) -> Any:
    dtypes = {args[0]: dtype for op, args, dtype in kernel.instructions if op == "load"}
    dtypes |= {output.operand: kernel.instructions[output.value].dtype for output in kernel.outputs}
    types = [_STORED[dtypes[j]].as_pointer() for j in range(len(moving))]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [*types, WORD]), "loop")
    function.linkage = "internal"
    *operands, size = function.args
    for operand in operands:
        operand.add_attribute("noalias")  # So that the loop always vectorizes.
    start, body, end = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(start)

    def place(j: int) -> Any:
        return builder.gep(operands[j], [index], inbounds=True) if moving[j] else operands[j]

    def load(j: int) -> Any:
        stored = "int8" if dtypes[j] == "bool" else dtypes[j]
        return Operations(builder, stored).cast(builder.load(place(j)), dtypes[j])

    def store(j: int, value: Any) -> None:
        builder.store(
            builder.zext(value, _STORED["bool"]) if dtypes[j] == "bool" else value, place(j)
        )

    fixed = {j: load(j) for j in dtypes if not moving[j]}
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(WORD)
    totals = {
        j: builder.phi(TYPES[dtypes[j]]) for j, _, fold in kernel.outputs if fold and j in fixed
    }
    values: list[Any] = []
    for op, args, dtype in kernel.instructions:
        if op == "load":
            values.append(fixed[args[0]] if args[0] in fixed else load(args[0]))
            continue
        operations = Operations(builder, kernel.instructions[args[-1]].dtype)
        given = [values[arg] for arg in args]
        values.append(operations.cast(given[0], dtype) if op == "cast" else operations(op, *given))
    results = {}
    for j, value, reduction in kernel.outputs:
        results[j] = values[value]
        if reduction:
            total = totals[j] if j in totals else load(j)
            results[j] = Operations(builder, dtypes[j]).fold(reduction, total, results[j])
        if moving[j]:
            store(j, results[j])
    following = builder.add(index, WORD(1), flags=("nsw",))
    for phi, first, later in [
        (index, WORD(0), following),
        *((totals[j], fixed[j], results[j]) for j in totals),
    ]:
        phi.add_incoming(first, start)
        phi.add_incoming(later, body)
    builder.cbranch(builder.icmp_signed("<", following, size), body, end)

    builder.position_at_end(end)
    for j in results.keys() & fixed.keys():
        store(j, results[j])
    builder.ret_void()
    return function
