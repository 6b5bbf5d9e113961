"""What differs between systems. scripts/test-platforms runs these on Windows and ARM too."""

import threading

import llvmlite.binding as llvm
import numpy as np
import pytest
from harness import assert_close

import optrules
from optrules.cpu import block_coding, kernels, machine_code, native, pool

pytestmark = pytest.mark.fast


def test_a_save_waits_for_a_reader(tmp_path):
    optimizer, path = optrules.Optimizer(optrules.adam, [w := np.ones(3)]), tmp_path / "run"
    optrules.save(path, optimizer)
    optimizer.step([np.ones(3)])
    with path.open("rb") as reader:
        threading.Timer(0.3, reader.close).start()
        optrules.save(path, optimizer)
    w[:] = 0
    optrules.load(path, optimizer)
    assert_close(w, 0.999)


def test_threads_and_narrow_state_give_the_same_step(set_threads):
    rule, ends = optrules.clip(optrules.low_precision(optrules.adam, bits=8), 1), []
    g = np.random.default_rng(0).standard_normal(600_000, "float32")
    for threads in (1, 3):
        set_threads(threads)
        optimizer = optrules.Optimizer(rule, [w := np.zeros_like(g)])
        for _ in range(5):
            optimizer.step([g])
        ends.append(w)
    assert (ends[0] == ends[1]).all()
    assert_close(np.median(-ends[0] * np.sign(g)), 5e-3, 0.02)


def test_the_code_for_apples_processors_uses_neon_and_ordered_atomics(monkeypatch):
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("arm64-apple-darwin")
    # On Windows, llvmlite's own code model would change the target to ELF.
    machine, texts = target.create_target_machine("apple-m1", opt=3, codemodel="default"), []

    class Engine:
        def add_module(self, module):
            texts.append(machine.emit_assembly(module))

        def finalize_object(self):
            pass

        def get_function_address(self, name):
            return 0

    compiled, seen = kernels.compiled_kernel, []
    monkeypatch.setattr(
        "optrules.cpu.program.compiled_kernel", lambda *x: seen.append(x) or compiled(*x)
    )
    for rule in (optrules.adam, optrules.low_precision(optrules.adam, bits=8)):
        optrules.Optimizer(rule, [np.ones(1000, "float32")])
    monkeypatch.setattr(machine_code, "_compiler", lambda: (machine, Engine()))
    for each in seen:
        compiled.__wrapped__(*each)
    block_coding._compiled_ends.__wrapped__()
    native.compiled(pool._helper_main)
    *steps, helper = texts
    assert any("fsqrt.4s" in x and "umax.4s" in x for x in steps)
    assert "ldaddal" in helper and "swpal" in helper
