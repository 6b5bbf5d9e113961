"""`gpu.fused`."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from formulas import OPAQUE, from_formula
from harness import NUMBA, PYTHON, TORCH, C, Run, assert_close, assert_same_steps, normal
from on_device import DeviceArray

import optrules
from optrules import adam, clip, gpu, max_norm, nan_guard, sgd

SHAPES = [(3, 7), (5,), (), (0, 2), (67, 131)]


@pytest.mark.parametrize(
    "made",
    [
        adam(learning_rate=optrules.schedules.cosine(0.1, 8)),
        max_norm(clip(nan_guard(optrules.rmsprop(momentum=0.5)), 5), 2),
    ],
    ids=repr,
)
def test_matches_the_plain_graph(jax_on_cuda, made):
    def values(seed):
        return [x.astype("float32") if x.ndim == 2 else x for x in normal(seed, SHAPES)]

    on_gpu, plain = Run(gpu.fused(made), *values(0), mode="JAX"), Run(made, *values(0), fused=False)
    for seed in range(1, 11):
        grads = values(seed)
        if seed % 3 == 0 and "nan_guard" in repr(made):
            grads[1][4] = np.nan
        assert_same_steps(on_gpu.step(*grads), plain.step(*grads), values(0))
    stays = [not isinstance(x.get_value(borrow=True), np.ndarray) for x in on_gpu.updates]
    assert all(stays)


def test_from_a_loss_with_32_bit_jax(jax_on_cuda):
    import jax

    w, rate = pytensor.shared(np.ones(3, "float32")), pytensor.shared(0.1)
    loss = pt.sqr(w).sum()
    updates = gpu.fused(clip(nan_guard(adam)))(beta1=0.5)(loss, [w], rate)
    with jax.enable_x64(False):
        step = pytensor.function([], loss, updates=updates, mode="JAX")
        assert step() == 3
        rate.set_value(0.2)
        step()
    assert_close(w.get_value(), 0.7, 1e-5)
    assert [x.get_value() for x in updates if x.name == "adam.t"] == [2]


def test_jax_runs_what_kernels_cannot(jax_on_cuda):
    made = clip(from_formula(OPAQUE["sort"]))
    on_gpu, plain = (
        Run(each, *normal(0, [(3, 4)]), mode=mode)
        for each, mode in [(gpu.fused(made), "JAX"), (made, PYTHON)]
    )
    for grads in (normal(1, [(3, 4)]), normal(2, [(3, 4)])):
        assert_close(on_gpu.step(*grads), plain.step(*grads))


def test_errors_in_a_step_change_nothing(jax_on_cuda):
    run = Run(gpu.fused(nan_guard(sgd, patience=1)), [1, 1], mode="JAX")
    run.step([1, 1]), run.step([np.nan, 1])
    with pytest.raises(ValueError, match=r"gradient of a has shape \(1,\)"):
        run.step([1])
    with pytest.raises(FloatingPointError, match="patience=1"):
        run.step([np.nan, 1])
    assert_close(run.step([1, 1]), 0.98)


@pytest.mark.parametrize("mode", [NUMBA, C, PYTHON, TORCH, None, pytensor.Mode("py", None)])
def test_other_modes_say_what_to_use(mode):
    with pytest.raises(ValueError, match=r'mode="JAX"\) on a CUDA device.*gpu\.Optimizer'):
        Run(gpu.fused(adam), [1, 1], mode=mode).step([1, 1])


def test_jax_on_the_cpu_says_what_to_use(fake):
    pytest.importorskip("jax")
    with pytest.raises(RuntimeError, match="JAX runs on 'cpu'"):
        Run(gpu.fused(adam), [1, 1], mode="JAX")


def test_the_examples_in_the_docs(jax_on_cuda):
    page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text("utf-8")
    names = {"to_gpu": DeviceArray}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert_close(names["w"].get_value(), 0.9, 1e-5)


def test_is_a_value_and_refuses_foreign_rules():
    made = gpu.fused(clip(adam))(learning_rate=0.5)
    assert pickle.loads(pickle.dumps(made)) == made == eval(repr(made), vars(optrules))
    with pytest.raises(TypeError, match="dict is not an optrules rule"):
        gpu.fused(clip(dict))


@pytest.mark.parametrize("around", [gpu.fused, lambda rule: rule], ids=["kernels", "plain"])
def test_patience_does_not_rely_on_an_error_inside_xla(jax_on_cuda, monkeypatch, around):
    """On CUDA that error would come only after the shared variables were replaced."""
    import jax

    monkeypatch.delattr(jax.debug, "callback")
    run = Run(around(nan_guard(adam, patience=0)), [1, 1], mode="JAX")
    for _ in range(3):  # JAX takes a faster path after the first call.
        run.step([1, 1])
        held = [x.get_value(borrow=True) for x in run.updates]
        with pytest.raises(FloatingPointError, match="patience=0") as caught:
            run.step([np.nan, 1])
        assert isinstance(caught.value, jax.errors.JaxRuntimeError)
        assert all(
            x.get_value(borrow=True) is old for x, old in zip(run.updates, held, strict=True)
        )


@pytest.mark.parametrize("made", [clip(nan_guard(adam, patience=1)), clip(optrules.muon)], ids=repr)
def test_a_rule_uses_the_kernels_by_itself(made, jax_on_cuda):
    shapes = [(3, 4), (5,), (4, 3)]
    on_gpu, plain = (Run(made, *normal(0, shapes), mode=mode) for mode in ("JAX", PYTHON))
    assert "CudaStep" in on_gpu.function.dprint(file="str")
    for seed in (1, 2):
        assert_close(on_gpu.step(*normal(seed, shapes)), plain.step(*normal(seed, shapes)))


def test_without_pycuda_it_is_a_plain_graph(jax_on_cuda, monkeypatch):
    monkeypatch.setattr("optrules.cuda.driver.available", lambda: False)
    run = Run(sgd, [1, 1], mode="JAX")
    assert "Step" not in run.function.dprint(file="str")
    assert_close(run.step([1, 1]), 0.99)
