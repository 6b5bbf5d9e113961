"""Runs a step from inside a function that PyTensor's Numba back end compiles.

That back end's compile time grows quickly with the number of arrays, so this emits a few
instructions for each and calls the driver, which is compiled separately, by name.
"""

from collections.abc import Collection
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from optrules.cpu.compiling import cache_key
from optrules.cpu.intrinsics import WORD
from optrules.cpu.program import program_for
from optrules.plan.dataflow import Buffer, Dataflow


def step_function(flow: Dataflow, in_place: Collection[int]) -> tuple[Any, str]:
    """A function that Numba code can call with the step's inputs, and its key in the disk cache."""
    program, symbol = program_for(flow), f"optrules_{flow.digest}"
    llvmlite.binding.add_symbol("optrules_run", program.run)
    llvmlite.binding.add_symbol(symbol, program.address)
    kinds = [
        types.Array(numba.from_dtype(np.dtype(b.dtype)), len(b.shape), "C") for b in flow.buffers
    ]
    results = [kinds[index] for index in flow.written]
    result = results[0] if len(results) == 1 else types.Tuple(results)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arrays, copies = [], []
        for i, (value, given) in enumerate(
            zip(cgutils.unpack_tuple(builder, args[0]), signature.args[0], strict=True)
        ):
            usable = _is_c_array(given, kinds[i]) and (
                i not in flow.written or (i in in_place and given.mutable)
            )
            if not usable:
                convert = _converter(given, flow.buffers[i], private=i in flow.written)
                value = context.compile_internal(builder, convert, kinds[i](given), [value])
                copies.append(i)
            arrays.append(value)

        views = [
            context.make_array(k)(context, builder, x) for k, x in zip(kinds, arrays, strict=True)
        ]
        words = [builder.ptrtoint(view.data, WORD) for view in views]
        words += [n for view in views for n in cgutils.unpack_tuple(builder, view.shape)]
        table = cgutils.alloca_once(builder, WORD, len(words))
        for i, word in enumerate(words):
            builder.store(word, builder.gep(table, [WORD(i)]))
        run = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(WORD, [table.type] * 2), "optrules_run"
        )
        failed = builder.call(run, [ir.GlobalVariable(builder.module, WORD, symbol), table])
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, failed)):
            for i in copies:
                context.nrt.decref(builder, kinds[i], arrays[i])
            context.call_conv.return_exc(builder)

        for i in sorted(set(copies) ^ set(flow.written)):
            (context.nrt.decref if i in copies else context.nrt.incref)(
                builder, kinds[i], arrays[i]
            )
        outputs = [arrays[index] for index in flow.written]
        return outputs[0] if len(outputs) == 1 else context.make_tuple(builder, result, outputs)

    @intrinsic
    def optrules_step(typing: Any, *inputs: Any) -> Any:
        return result(types.StarArgTuple.from_types(inputs)), emit

    return optrules_step, cache_key(f"{flow.digest} {sorted(in_place)}")


def _is_c_array(given: Any, wanted: Any) -> bool:
    return (
        isinstance(given, types.Array)
        and (given.dtype, given.ndim, given.layout) == (wanted.dtype, wanted.ndim, "C")
        and given.aligned
    )


def _converter(given: Any, buffer: Buffer, private: bool) -> Any:
    """A function to a C-ordered array, which is a copy if it must be `private`."""
    if getattr(given, "ndim", 0) != len(buffer.shape):
        raise TypeError(f"{buffer.label} is {given}, but should have shape {buffer.shape}.")
    dtype = np.dtype(buffer.dtype).type
    if not isinstance(given, types.Array) or given.dtype != numba.from_dtype(dtype):
        return lambda x: np.asarray(x).astype(dtype).copy()
    if private or not given.mutable or not given.aligned:
        return lambda x: x.copy()
    return lambda x: np.ascontiguousarray(x)
