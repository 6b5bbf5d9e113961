"""Prints a kernel as a Numba loop. Only operation names, dtypes and indices reach the text."""

from functools import cache
from typing import Any

import numba
import numpy as np

from optrules.cpu import intrinsics
from optrules.cpu.compiling import c_function, internal
from optrules.plan.dataflow import DTYPES, FOLDS, OPERATORS
from optrules.plan.stages import Kernel

_OPERATORS = OPERATORS | {"int_div": "//", "mod": "%", "pow": "**"}
_NUMPY = ["abs", "sign", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"]
_NUMPY += ["floor", "ceil", "isnan", "isinf"]
EXPRESSIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    **{name: f"np.{name}({{0}})" for name in _NUMPY},
    "cast": "{0}",
    "neg": "-{0}",
    "invert": "~{0}",
    "sqr": "{0} * {0}",
    "reciprocal": "np.reciprocal({0})",
    "switch": "select({0}, {1}, {2})",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "clip": "select({0} < {1}, {1}, select({0} > {2}, {2}, {0}))",
}


def kernel_source(kernel: Kernel, moving: tuple[bool, ...]) -> str:
    """The source of `kernel(addresses, count)`, which does `count` consecutive elements.

    `moving` says which operands advance with the element. The others stay on one value.
    """
    before, body, after = [], [], []
    dtypes = {}
    for index, (op, args, dtype) in enumerate(kernel.instructions):
        if op != "load":
            expression = EXPRESSIONS[op].format(*(f"v{arg}" for arg in args))
            body.append(f"v{index} = {dtype}({expression})")
            continue
        dtypes[args[0]] = dtype
        if moving[args[0]]:
            body.append(f"v{index} = {dtype}(x{args[0]}[i])")
        else:
            before.append(f"v{index} = {dtype}(x{args[0]}[0])")
    for operand, value, reduction in kernel.outputs:
        dtypes[operand] = dtype = kernel.instructions[value].dtype
        target = f"x{operand}[i]"
        if not moving[operand]:
            target = f"total{operand}"
            before.append(f"{target} = {dtype}(x{operand}[0])")
            after.append(f"x{operand}[0] = {target}")
        body.append(f"{target} = {_combined(reduction, dtype, target, f'v{value}')}")

    operands = range(len(moving))
    stored = [dtypes[j].replace("bool", "int8") for j in operands]  # Numba's bool is one bit.
    pointers = ", ".join(f"pointer(words[{j}], {stored[j]})" for j in operands)
    return "\n".join(
        [
            "@internal",
            f"def loop(count, {', '.join(f'x{j}' for j in operands)}):",
            "    assume_no_overlap()",
            *(f"    {line}" for line in before),
            "    for i in range(count):",
            *(f"        {line}" for line in body),
            *(f"    {line}" for line in after),
            "def kernel(addresses, count):",
            "    words = pointer(addresses, int64)",
            f"    loop(count, {pointers})",
        ]
    )


def _combined(reduction: str | None, dtype: str, total: str, value: str) -> str:
    if reduction is None:
        return value
    if dtype.startswith("float"):
        return f"fold('{reduction}', {total}, {value})"
    return f"{dtype}({EXPRESSIONS[FOLDS[reduction]].format(total, value)})"


@cache
def compiled_kernel(kernel: Kernel, moving: tuple[bool, ...]) -> Any:
    source = kernel_source(kernel, moving)
    namespace: dict[str, Any] = vars(intrinsics) | {
        "__name__": __name__,
        "np": np,
        "internal": internal,
    }
    namespace |= {dtype: numba.from_dtype(np.dtype(dtype)) for dtype in DTYPES}
    exec(source, namespace)
    return c_function(namespace["kernel"], "void(int64, int64)", source)
