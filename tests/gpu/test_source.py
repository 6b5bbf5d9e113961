"""The printed text, and what nvcc makes of it."""

import re
import shutil
import subprocess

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
from optrules.cuda.driver import NVCC_OPTIONS

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
_compiled = set()


def nvcc(folder, source, *options):
    (folder / "kernels.cu").write_text(source)
    command = ["nvcc", *NVCC_OPTIONS, *options, "kernels.cu", "-o", "out"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def assert_compiles_without_spills(folder, rules, *targets):
    """Rules share many stages word for word, so each text is compiled once."""
    stages = {}
    for made in rules:
        for dtype in ("float32", "float64"):
            prelude, texts = split(gpu.source(made, dtype))
            stages |= dict.fromkeys(texts)
    new = [x for x in stages if x not in _compiled]
    source = prelude + "\n".join(x.replace("stage_N", f"stage_{i}") for i, x in enumerate(new))
    report = nvcc(folder, source, "--fatbin", "--resource-usage", *targets)
    spills = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(spills) >= 2 * (len(new) + 1)
    assert set(spills) == {("0", "0")}
    _compiled.update(new)


@needs_nvcc
@pytest.mark.parametrize("part", range(3))
@pytest.mark.slow
def test_nvcc_compiles_every_rule(part, tmp_path):
    rules = [example(definition) for definition in PRINTABLE[part::3]]
    both_from_one_pass = "-gencode=arch=compute_75,code=[sm_75,sm_90]"
    assert_compiles_without_spills(tmp_path, [*rules, *map(guarded, rules)], both_from_one_pass)


@needs_nvcc
def test_nvcc_compiles_users_rules_and_the_widest_stack(tmp_path):
    widest = max_norm(clip(nan_guard(momentum(optrules.adasecant), patience=3)), 2)
    narrow = nan_guard(optrules.low_precision(optrules.lamb, bits=8))
    cosine = adam(learning_rate=optrules.schedules.cosine(0.1, 10))
    targets = [f"-gencode=arch=compute_{x},code=sm_{x}" for x in (75, 90)]
    own = [from_formula(FUSABLE[name]) for name in ("the step", "masks", "any", "special")]
    assert_compiles_without_spills(tmp_path, [widest, cosine, narrow, *own], *targets)


@needs_nvcc
def test_float32_is_moved_16_bytes_at_a_time_and_computed_in_float32(tmp_path):
    nvcc(tmp_path, gpu.source(clip(nan_guard(adam))), "--ptx", "-arch=sm_90")
    kernels = (tmp_path / "out").read_text().split(".entry ")
    step = kernels[-1]
    assert (step.count("ld.global.v4.f32"), step.count("st.global.v4.f32")) == (4, 3)
    # The same launch also stores the norm, in a branch of its own.
    assert ".f64" not in step[step.index("ld.global.v4.f32") : step.rindex("st.global.v4.f32")]
    assert not any(re.search(r"\b(atom|red)\.", x) for x in kernels)
    nvcc(tmp_path, gpu.source(adam), "--ptx", "-arch=sm_90")
    assert ".f64" not in (tmp_path / "out").read_text().split(".entry ")[-1]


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


@needs_nvcc
def test_nvcc_lists_its_targets():
    assert {"sm_75", "sm_90"} <= set(optrules.cuda.driver._nvcc_targets())
