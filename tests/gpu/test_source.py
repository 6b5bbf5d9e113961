"""The printed text, and what NVRTC makes of it."""

import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from catalogue import (
    DEFINITIONS,
    NOT_ON_ARRAYS,
    PARTLY_FUSED,
    PRINTABLE,
    build,
    example,
    guarded,
    sample,
)
from fake_cuda import split
from formulas import FUSABLE, OPAQUE, from_formula
from harness import Late, python

import optrules
from optrules import adam, clip, gpu, max_norm, momentum, nan_guard, sgd, wrapper
from optrules.cuda import nvrtc

needs_nvrtc = pytest.mark.skipif(not find_spec("nvidia"), reason="NVRTC is not installed")
TARGETS = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100"]


def assert_compiles_without_spills(rules, *targets, dtypes=("float32", "float64")):
    """Rules share many stages word for word, so each text is compiled once."""
    stages = {}
    for made in rules:
        for dtype in dtypes:
            prelude, texts = split(gpu.source(made, dtype))
            stages |= dict.fromkeys(texts)
    source = prelude + "\n".join(x.replace("stage_N", f"stage_{i}") for i, x in enumerate(stages))
    for target in targets:
        report = nvrtc.compiled_by_nvrtc(source, target, "--ptxas-options=-v", "--no-cache").log
        spills = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", report)
        assert len(spills) >= len(stages) + 1
        assert set(spills) == {("0", "0")}, target


@needs_nvrtc
@pytest.mark.parametrize("part", range(len(TARGETS)))
def test_nvrtc_compiles_every_rule_for_some_target(part):
    rules = [example(definition) for definition in PRINTABLE[part :: len(TARGETS)]]
    assert_compiles_without_spills(rules, TARGETS[part], dtypes=["float32"])


@needs_nvrtc
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_nvrtc_compiles_every_rule_for_every_target(target):
    rules = [example(definition) for definition in PRINTABLE]
    assert_compiles_without_spills([*rules, *map(guarded, rules)], target)


@needs_nvrtc
def test_nvrtc_compiles_users_rules_and_the_widest_stack():
    widest = max_norm(clip(nan_guard(momentum(optrules.adasecant), patience=3)), 2)
    narrow = nan_guard(optrules.low_precision(optrules.lamb, bits=8))
    cosine = adam(learning_rate=optrules.schedules.cosine(0.1, 10))
    own = [from_formula(FUSABLE[name]) for name in ("the step", "masks", "any", "special")]
    assert_compiles_without_spills([widest, cosine, narrow, *own], "sm_90")


@needs_nvrtc
def test_compiled_code_is_cached_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(
        nvrtc, "pytensor", SimpleNamespace(config=SimpleNamespace(base_compiledir=tmp_path))
    )
    source = gpu.source(sgd)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(nvrtc.cubin, [source] * 2, ["sm_90"] * 2)
    monkeypatch.delattr(nvrtc, "compiled_by_nvrtc")
    assert first.startswith(b"\x7fELF") and nvrtc.cubin(source, "sm_90") in (first, second)
    assert [x.suffix for x in tmp_path.glob("*/*")] == [".cubin"]


@needs_nvrtc
def test_float32_is_moved_16_bytes_at_a_time_and_computed_in_float32():
    def ptx(rule):
        return (
            nvrtc.compiled_by_nvrtc(gpu.source(rule), "compute_90").code.decode().split(".entry ")
        )

    kernels = ptx(clip(nan_guard(adam)))
    step = kernels[-1]
    assert (step.count("ld.global.v4.f32"), step.count("st.global.v4.f32")) == (4, 3)
    # The same launch also stores the norm, in a branch of its own.
    assert ".f64" not in step[step.index("ld.global.v4.f32") : step.rindex("st.global.v4.f32")]
    assert not any(re.search(r"\b(atom|red)\.", x) for x in kernels)
    assert ".f64" not in ptx(adam)[-1]


@pytest.mark.parametrize("definition", PRINTABLE, ids=lambda definition: definition.name)
def test_the_float32_element_loops_that_write_hold_no_float64(definition):
    _, stages = split(gpu.source(guarded(example(definition))))
    loops = re.findall(r"task\.walk<.*?\n  }, x", stages[-1], re.DOTALL)
    assert loops
    assert not any("double" in loop for loop in loops)


def test_the_text_holds_no_rates_sizes_or_names():
    text = gpu.source(adam)
    assert {gpu.source(adam(learning_rate=x), np.float32) for x in (0, 0.9, 1)} == {text}
    name = '"; asm("trap;"); //'
    params = [pytensor.shared(np.zeros(n, "float32"), name) for n in (7, 70_001)]
    assert gpu.source(adam, params=params) == text
    assert gpu.source(adam, "float64") != text


def test_selectors_need_no_parameters():
    w = pytensor.shared(np.zeros((3, 3), "float32"))
    for only in ("layer[0-3].W*", [w, "bias"], lambda p: p.ndim == 2):
        assert "sqrt" in gpu.source(max_norm(sgd, 1, only=only, exclude=None))


def test_what_cannot_be_printed_is_refused_by_name():
    @wrapper
    def sorting(inner, params, grads, state, t):
        return inner([pt.sort(g) for g in grads])

    @wrapper
    def counting(inner, params, grads, state, t):
        state.calls = pt.i0(state.calls)
        return inner(grads)

    def theano_rule(grads, params, rate=0.1):
        return {p: p - rate * g for p, g in zip(params, grads, strict=True)}

    for made, fault in [
        (clip(momentum(from_formula(OPAQUE["sort"]))), "^custom's step .* uses Sort"),
        (clip(sorting(adam)), "^sorting's gradient .* uses Sort"),
        (clip(counting(adam)), "^counting.calls .* uses I0"),
        (clip(adam(beta1=lambda k: pt.i0(k) / 2)), "^adam's beta1 .* uses I0"),
        (clip(theano_rule)(rate=0.5), "^theano_rule is not an optrules rule"),
        (clip, "^clip is not an optrules rule"),
        ("adam", "^'adam' is not an optrules rule"),
    ]:
        with pytest.raises((TypeError, ValueError), match=fault):
            gpu.source(made)
    for dtype in ("float16", None, "int32"):
        with pytest.raises(ValueError, match="dtype must be"):
            gpu.source(adam, dtype)


@pytest.mark.parametrize("name", [x for x in PARTLY_FUSED if x in NOT_ON_ARRAYS])
def test_the_built_in_parts_that_cannot_be_printed(name):
    (definition,) = [x for x in DEFINITIONS if x.name == name]
    with pytest.raises(ValueError, match=f"^{name}('s |\\.).*cannot be printed"):
        params = sample("float32")
        gpu.source(guarded(Late.resolve(build(definition), params)), params=params)


def test_it_needs_neither_pycuda_nor_jax():
    script = """
import sys
sys.modules.update(pycuda=None, jax=None)
from optrules import adam, gpu
print(gpu.available(), "__global__" in gpu.source(adam))
"""
    assert python("-c", script) == "False True\n"


@needs_nvrtc
def test_nvrtc_lists_its_targets():
    assert set(TARGETS) <= set(nvrtc.targets())
