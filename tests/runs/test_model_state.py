"""Running statistics and generators: in checkpoints, and under a guard."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import JAX, NUMBA, PYTHON, assert_close

import optrules
from optrules import adam, guarded, load, nan_guard, save

BATCHES = np.random.default_rng(0).standard_normal((6, 8, 3))


def small_model(mode=PYTHON, rule=adam, merge=lambda a, b: a | b):
    x, w = pt.tensor(shape=(8, 3)), pytensor.shared(np.ones(3), "w")
    mean = pytensor.shared(np.zeros(3), "mean")
    noise = pt.random.RandomStream(0).normal(size=(8,))
    loss = (((x - mean) @ w + noise) ** 2).mean()
    updates = merge(rule(loss, [w]), {mean: 0.5 * (mean + x.mean(0))})
    return pytensor.function([x], loss, updates=updates, mode=mode), updates, mean


def losses(step):
    return [float(step(x)) for x in BATCHES[3:]]


@pytest.mark.parametrize("mode", [PYTHON, NUMBA, JAX])
def test_a_function_resumes_with_its_statistics_and_draws(mode, tmp_path):
    step, _, _ = small_model(mode)
    step(BATCHES[0]), save(tmp_path / "run", step)
    wanted = losses(step)
    assert {"model:mean", "model:random#0"} < set(load(tmp_path / "run", step).loaded)
    assert losses(step) == wanted


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "uint32", "uint64", "float16", "complex64", "complex128"]
)
def test_model_state_of_any_dtype_comes_back(dtype, tmp_path):
    values = [1 - 2j if "complex" in dtype else 1, 0]
    w, seen = pytensor.shared(np.ones(3), "w"), pytensor.shared(np.array(values, dtype), "seen")
    updates = adam((w**2).sum(), [w]) | {seen: seen[::-1]}
    step = pytensor.function([], updates=updates, mode=PYTHON)
    save(tmp_path / "run", step), step(), load(tmp_path / "run", step)
    assert seen.get_value().tolist() == values


def test_files_with_and_without_model_state_go_to_either(tmp_path):
    step, updates, mean = small_model()
    save(tmp_path / "old", updates), step(BATCHES[0]), save(tmp_path / "new", step)
    assert "model:mean" in load(tmp_path / "old", step).missing
    assert mean.get_value().any()
    with pytest.warns(UserWarning, match="model:mean is unexpected"):
        assert "w" in load(tmp_path / "new", updates).loaded


@pytest.mark.parametrize("mode", [PYTHON, NUMBA, JAX])
def test_guarded_updates_stand_still_on_a_bad_batch_only(mode):
    rule = nan_guard(optrules.accumulate(adam, 2), max_norm=1e6)
    step, _, mean = small_model(mode, rule, guarded)
    for x in (1, np.nan, 1e9, 3):
        step(np.full((8, 3), float(x)))
    assert_close(mean.get_value(), 1.75)


def test_guarded_needs_a_guard():
    with pytest.raises(ValueError, match="have no guard"):
        small_model(merge=guarded)


def test_pytensor_mls_batch_norm_and_dropout(tmp_path):
    pytest.importorskip("pytensor_ml")
    from pytensor_ml import layers, optim, pytensorf

    x = layers.Input("x", shape=(None, 3))
    hidden = layers.BatchNorm("norm", n_in=4)(layers.Linear("one", n_in=3, n_out=4)(x))
    loss = ((layers.Dropout("drop", p=0.5)(hidden) - 1) ** 2).mean()
    step = optim.compile_train(loss, nan_guard(adam), inputs=[x], compile_kwargs={"mode": PYTHON})
    save(tmp_path / "run", step)
    wanted = losses(step)
    load(tmp_path / "run", step)
    assert losses(step) == wanted

    statistics = pytensorf.collect_non_trainable_updates(loss)
    updates = nan_guard(adam)(loss, pytensorf.collect_differentiable_params(loss))
    step = pytensorf.function([x], loss, updates=guarded(updates, statistics), mode=PYTHON)
    before = [s.get_value() for s in statistics]
    step(np.full((8, 3), np.nan))
    assert_close([s.get_value() for s in statistics], before, 0)
    step(BATCHES[0])
    assert all((s.get_value() != old).any() for s, old in zip(statistics, before, strict=True))
