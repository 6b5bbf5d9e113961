"""Turns a module of LLVM instructions into machine code, for the processor that Numba targets.

Numba's own route optimizes a module three times, and each module that it holds slows the next.
"""

from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target


@global_compiler_lock
def address_of(function: ir.Function, effort: int = 3) -> int:
    """Compile the function's module. Its name must be new, and the code is never freed."""
    machine, engine = _compiler()
    module = llvm.parse_assembly(str(function.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=effort)
    options.loop_vectorization, options.slp_vectorization = effort == 3, False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    engine.add_module(module)
    engine.finalize_object()
    return engine.get_function_address(function.name)


def processor() -> tuple[str, int]:
    """The name that LLVM knows it by, and the bits in its widest vectors."""
    _, name, features = cpu_target.target_context.codegen().magic_tuple()
    has = set(features.split(","))
    return name, 512 if "+avx512f" in has else 256 if "+avx" in has else 128


@cache
def _compiler() -> tuple[llvm.TargetMachine, llvm.ExecutionEngine]:
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    if processor()[1] == 512:  # For Intel's processors, LLVM would use only half of each vector.
        features += ",-prefer-256-bit"
    machine = llvm.Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)
    return machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
