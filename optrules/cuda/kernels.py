"""Prints stages as CUDA C++. Only operation names, dtypes and indices reach the text."""

import math
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from optrules.plan.dataflow import FOLDS, IN_LIBM, OPERATORS
from optrules.plan.stages import Kernel, identity

TYPES = {"bool": "bool", "int8": "signed char", "int16": "short", "int32": "int", "int64": "Word"}
TYPES |= {"float32": "float", "float64": "double"}

_EXPRESSIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in OPERATORS.items()},
    **{name: f"{function}({{all}})" for name, function in IN_LIBM.items()},
    **{name: f"{name}({{all}})" for name in ["sign", "maximum", "minimum", "clip"]},
    **{name: f"{name}({{all}})" for name in ["from_bfloat16", "from_float16"]},
    **{name: f"{name}({{all}}, first + i)" for name in ["to_bfloat16", "to_float16"]},
    "sigmoid": "1 / (1 + exp(-{0}))",
    "cast": "{0}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sqr": "{0} * {0}",
    "reciprocal": "1 / {0}",
    "int_div": "floor_div({all})",
    "mod": "floor_mod({all})",
    "isnan": "isnan({0})",
    "isinf": "isinf({0})",
    "switch": "{0} ? {1} : {2}",
}
_ON_INTEGERS = _EXPRESSIONS | {
    **dict.fromkeys(["floor", "ceil", "trunc"], "{0}"),
    **dict.fromkeys(["round_half_to_even", "round_half_away_from_zero"], "{0}"),
    **dict.fromkeys(["isnan", "isinf"], "false"),
    "abs": "{0} < 0 ? -{0} : {0}",
    "invert": "~{0}",
    "pow": "pow(double({0}), double({1}))",
    "int_div": "floor_div(Word({0}), Word({1}))",
    "mod": "floor_mod(Word({0}), Word({1}))",
}
_BY_KIND = {
    "f": _EXPRESSIONS,
    "i": _ON_INTEGERS,
    "b": _ON_INTEGERS | {"abs": "{0}", "invert": "!{0}"},
}

# Past these, a loop would spill. It reads its scalars at each element, and halves its packs.
_OPERANDS_IN_REGISTERS, _PACKS_IN_REGISTERS = 32, 30
# With no least number of blocks in its bounds, ptxas would rather spill than use more registers.
_KERNEL = """extern "C" __global__ void __launch_bounds__(THREADS, 1)
stage_{}(const Word* tables, const Word* loop_of_block, const Word* buffers)"""


class DeviceFunction(NamedTuple):
    """A kernel, and which of its operands move with the element. The others are scalars.

    The last operands are three seeds for each that is `encoded`.
    """

    kernel: Kernel
    moving: tuple[bool, ...]
    decoded: tuple[int, ...] = ()
    encoded: tuple[int, ...] = ()


def module_source(stages: Sequence[Sequence[DeviceFunction]]) -> str:
    """The kernels `stage_0`, `stage_1` and so on. Each block runs one of its stage's functions."""
    pieces = [files(__package__).joinpath("prelude.cuh").read_text("utf-8")]
    for stage, functions in enumerate(stages):
        names = [f"stage_{stage}_loop_{number}" for number in range(len(functions))]
        for name, function in zip(names, functions, strict=True):
            walks = any(function.moving) or any(x.reduction for x in function.kernel.outputs)
            body = _array_body(function) if walks else _scalar_body(function.kernel)
            pieces.append(_block(f"DEVICE void {name}(const Task& task)", body))
        cases = [f"case {number}: return {name}(task);" for number, name in enumerate(names)]
        body = [
            f"__shared__ Word room[{max(len(function.moving) for function in functions)}];",
            "const Task task(tables, loop_of_block, buffers, room);",
            "if (task.is_skipped(buffers)) return;",
            *_block("switch (task.loop->function)", cases).splitlines(),
        ]
        pieces.append(_block(_KERNEL.format(stage), body))
    return "\n".join(pieces)


def _scalar_body(kernel: Kernel) -> list[str]:
    lines = ["if (threadIdx.x > 0) return;", "constexpr int first = 0, i = 0;"]
    lines += [_definition(kernel, index, False) for index in range(len(kernel.instructions))]
    for operand, value, _ in kernel.outputs:
        lines.append(f"task.scalar<{_type(kernel, value)}>({operand}) = v{value};")
    return lines


def _array_body(function: DeviceFunction) -> list[str]:
    kernel, moving, decoded, encoded = function
    before, loads, element, stores, after = (list[str]() for _ in range(5))
    scalars = before if len(moving) <= _OPERANDS_IN_REGISTERS else element
    arrays: dict[int, str] = {}
    for index, (op, args, dtype) in enumerate(kernel.instructions):
        if op == "load" and not moving[args[0]]:
            scalars.append(_definition(kernel, index, False))
            continue
        element.append(_definition(kernel, index, True))
        if op == "load":
            j = args[0]
            arrays[j] = "int8" if j in decoded else dtype
            loads.append(f"auto in{j} = x{j}.{'decoded' if j in decoded else 'pack'}<W>();")
    for operand, value, reduction in kernel.outputs:
        dtype, name = kernel.instructions[value].dtype, _type(kernel, value)
        if reduction:
            fold, total = _EXPRESSIONS[FOLDS[reduction]], f"total{operand}"
            before.append(f"{name} {total} = {_literal(identity(reduction, np.dtype(dtype)))};")
            element.append(f"{total} = {_applied(fold, [total, f'v{value}'])};")
            combine = f"[]({name} a, {name} b) {{ return {_applied(fold, 'ab')}; }}"
            after.append(f"reduce(task, {operand}, {total}, {combine});")
        elif operand in encoded:
            arrays[operand] = "int8"
            seeds = len(moving) - 3 * (len(encoded) - encoded.index(operand))
            before.append(f"Encoder encoder{operand}(task, {seeds});")
            element.append(f"encoder{operand}.put(W == 4 ? i : first % 4, v{value});")
        else:
            arrays[operand] = dtype
            loads.append(f"Pack<{name}, W> out{operand};")
            element.append(f"out{operand}[i] = v{value};")
            stores.append(f"x{operand}.pack<W>() = out{operand};")

    for j, dtype in arrays.items():
        kind = "Codes" if j in decoded + encoded else f"Array<{TYPES[dtype]}>"
        before.append(f"{kind} x{j}(task, {j});")
    width = 2 if all(np.dtype(dtype).itemsize == 8 for dtype in arrays.values()) else 4
    if len(loads) > _PACKS_IN_REGISTERS:
        width //= 2
    # A loop that stores nothing has few loads in flight, and may start its next ones early.
    unroll = 1 if stores else max(1, 4 // max(1, len(arrays)))
    body = [
        "constexpr int W = decltype(width)::value;",
        *loads,
        "#pragma unroll",
        *_block("for (int i = 0; i < W; ++i)", element).splitlines(),
        *stores,
    ]
    walk = _block(f"task.walk<{width}, {unroll}>([&](auto width, Word first)", body).rstrip()
    if encoded:
        calls = [f"encoder{j}.store(x{j}, first);" for j in encoded]
        walk = _block("task.walk_blocks([&](auto width, Word first)", body).rstrip()
        walk += _block(", [&](Word first)", calls).rstrip()
    walk += "".join(f", x{j}" for j in arrays) + ");"
    return [*before, *walk.splitlines(), *after]


def _definition(kernel: Kernel, index: int, per_element: bool) -> str:
    op, args, _ = kernel.instructions[index]
    name = _type(kernel, index)
    if op == "load":
        value = f"in{args[0]}[i]" if per_element else f"task.scalar<{name}>({args[0]})"
    else:
        kind = np.dtype(kernel.instructions[args[-1]].dtype).kind
        value = _applied(_BY_KIND[kind][op], [f"v{arg}" for arg in args])
    return f"const {name} v{index} = {value};"


def _applied(expression: str, args: Sequence[str]) -> str:
    return expression.format(*args, all=", ".join(args))


def _type(kernel: Kernel, index: int) -> str:
    return TYPES[kernel.instructions[index].dtype]


def _literal(number: float) -> str:
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    return f"{number + 1} - 1" if number < 0 else str(int(number))  # -2**63 is no C++ literal.


def _block(head: str, lines: Sequence[str]) -> str:
    return "".join([f"{head} {{\n", *(f"  {line}\n" for line in lines), "}\n"])
