"""Runs a step from inside a function that PyTensor's Numba back end compiles.

That back end's compile time grows quickly with the number of arrays, so this emits a few
instructions for each and calls the driver, which is compiled separately, by name.
"""

import ctypes
import inspect
import weakref
from collections.abc import Callable, Collection, Sequence
from hashlib import sha256
from importlib.resources import files

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from optrules.cpu.operations import WORD
from optrules.cpu.program import Program
from optrules.plan.dataflow import Buffer, Dataflow

_FREED = "This optimizer step was freed with its PyTensor function. Keep that function."
# By digest, the word in which compiled code finds its program. Numba never unloads code, and may
# link a later function to it, so the word outlives the program and then holds 0.
_cells: dict[str, ctypes.c_int64] = {}


def step_function(
    flow: Dataflow, program: Program, in_place: Collection[int]
) -> tuple[object, str]:
    """A function that Numba code can call with the step's inputs, and its key in the disk cache."""
    symbol, cell = f"optrules_{flow.digest}", _cells.setdefault(flow.digest, ctypes.c_int64())
    cell.value = program.address
    weakref.finalize(program, setattr, cell, "value", 0).atexit = False
    llvmlite.binding.add_symbol("optrules_run", program.run)
    llvmlite.binding.add_symbol(symbol, ctypes.addressof(cell))
    # Numba keeps `emit` for good, so it must hold neither the program nor the whole dataflow.
    buffers, written = flow.buffers, flow.written
    kinds = [_array_type(buffer) for buffer in buffers]
    results = [kinds[index] for index in written]
    result = results[0] if len(results) == 1 else types.Tuple(results)

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        module = builder.module
        address = builder.load(
            module.globals.get(symbol) or ir.GlobalVariable(module, WORD, symbol)
        )
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, address)):
            context.call_conv.return_user_exc(builder, ReferenceError, (_FREED,))
        arrays, copies = list(args), []
        for i, given in enumerate(signature.args):
            private = i in written and i not in in_place
            if convert := _converter(given, buffers[i], i in written, private):
                arrays[i] = context.compile_internal(builder, convert, kinds[i](given), [args[i]])
                copies.append(i)

        views = [context.make_array(kinds[i])(context, builder, x) for i, x in enumerate(arrays)]
        with cgutils.if_unlikely(builder, _call_driver(builder, address, views)):
            for i in copies:
                context.nrt.decref(builder, kinds[i], arrays[i])
            # The driver's exception is the one raised. Storing another marks this as an error
            # path, which lets Numba drop its reference counting on every array.
            context.call_conv.set_static_user_exc(builder, RuntimeError)
            context.call_conv.return_exc(builder)

        for i in sorted(set(copies) ^ set(written)):
            count = context.nrt.decref if i in copies else context.nrt.incref
            count(builder, kinds[i], arrays[i])
        outputs = [arrays[index] for index in written]
        return outputs[0] if len(outputs) == 1 else context.make_tuple(builder, result, outputs)

    def optrules_step(typing: Context, *inputs: types.Type) -> tuple[Signature, object]:
        return result(*inputs), emit

    # With `*inputs`, Numba would pack them all into one more tuple, at a quadratic cost.
    vars(optrules_step)["__signature__"] = inspect.Signature(
        [
            inspect.Parameter(f"x{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for i in range(1 + len(kinds))
        ]
    )
    # PyTensor caches what this file emits, so its key changes with any edit here.
    source = files(__package__).joinpath("numba_entry.py").read_bytes()
    key = sha256(source + f"{flow.digest} {sorted(in_place)}".encode())
    return intrinsic(optrules_step), key.hexdigest()


def _call_driver(
    builder: ir.IRBuilder, address: ir.Value, arrays: list[cgutils.Structure]
) -> ir.Value:
    """Emit the call, and return whether it failed."""
    words = [builder.ptrtoint(array.data, WORD) for array in arrays]
    words += [length for array in arrays for length in cgutils.unpack_tuple(builder, array.shape)]
    table = cgutils.alloca_once(builder, WORD, len(words))
    for i, word in enumerate(words):
        builder.store(word, builder.gep(table, [WORD(i)]))
    kind = ir.FunctionType(WORD, [WORD, table.type])
    run = cgutils.get_or_insert_function(builder.module, kind, "optrules_run")
    return cgutils.is_not_null(builder, builder.call(run, [address, table]))


def _array_type(buffer: Buffer) -> types.Array:
    return types.Array(numba.from_dtype(np.dtype(buffer.dtype)), len(buffer.shape), "C")


def _converter(
    given: types.Type, buffer: Buffer, written: bool, private: bool
) -> Callable[[np.ndarray], np.ndarray] | None:
    """A function that makes an input fit for the driver, or None if it already is."""
    if getattr(given, "ndim", 0) != len(buffer.shape):
        raise TypeError(f"{buffer.label} is {given}, but should have shape {buffer.shape}.")
    dtype = np.dtype(buffer.dtype).type
    if not isinstance(given, types.Array) or given.dtype != _array_type(buffer).dtype:
        return lambda x: np.asarray(x).astype(dtype).copy()
    if private or not given.aligned or (not given.mutable and (written or given.layout != "C")):
        return lambda x: x.copy()
    if given.layout == "C":
        return None
    # `ascontiguousarray` would give a scalar an axis.
    return (lambda x: np.ascontiguousarray(x)) if buffer.shape else lambda x: x.copy()
