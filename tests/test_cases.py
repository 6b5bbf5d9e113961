"""Small inputs with known answers. Each stands for a kind of fault."""

import json

import numpy as np
import pytensor
import pytest
from harness import JAX, NUMBA, PATHS, C, Run, assert_close

import optrules
from optrules import adam, adasecant, clip, max_norm, nan_guard, rmsprop, sgd
from optrules.cpu.tasks import task_ranges

SGD, ADAM = sgd(learning_rate=0.1), adam(learning_rate=0.1)
ONES32 = np.ones(2, "float32")


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture
def optimizing_numba(monkeypatch):
    """Fast-math does its harm in the optimizer, which scripts/test turns down."""
    monkeypatch.setenv("NUMBA_OPT", "3")
    with pytensor.config.change_flags(numba__cache=False):
        yield


@pytest.mark.parametrize("rate", [0.1, np.float64(0.1), np.array(0.1), pytensor.shared(0.1)])
def test_a_float64_rate_keeps_a_float32_scalar(path, rate):
    with pytensor.config.change_flags(floatX="float64"):
        run = Run(adam, np.array(1, "float32"), learning_rate=rate, **path)
    assert_close(run.step(1), 0.9, 1e-6)
    assert (
        run.values[0].dtype == run.state("adam.m").dtype == run.state("adam.v").dtype == "float32"
    )


def test_centered_rmsprop_survives_rounding(path):
    run = Run(rmsprop(learning_rate=0.1, centered=True), np.ones(100, "float32"), **path)
    for _ in range(500):
        run.step(np.arange(1, 101) / 10)
    assert np.isfinite(run.values[0]).all()


def test_a_zero_rate_still_updates_the_moments(path):
    run = Run(adam(learning_rate=pytensor.shared(0.0)), [1, 1], **path)
    assert run.step([0, 1]).tolist() == [1, 1]
    assert_close(run.state("adam.m"), [0, 0.1])


def test_where_epsilon_goes(path):
    assert_close(Run(ADAM, 1, **path).step(1e-8), 0.95)
    assert_close(Run(ADAM(bias_correction="rate"), 1, **path).step(1e-8), 0.996935, 1e-6)


def test_one_exact_clock(path):
    run = Run(ADAM, 1, 1, **path)
    assert_close(run.step(1, 1), [0.9, 0.9], 1e-8)
    assert run.state("adam.t") == 1
    next(x for x in run.updates if x.name == "adam.t").set_value(2**24)
    run.step(1, 1)
    assert run.state("adam.t") == 2**24 + 1


def test_clip_does_not_overflow(path):
    assert_close(Run(clip(SGD), ONES32, **path).step([3e19, 4e19]), [0.94, 0.92], 1e-6)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("mode", [NUMBA, JAX])
def test_extreme_norms_survive_each_compiler(mode, fused, optimizing_numba):
    limit = pytensor.shared(1.0)
    for dtype, sizes in {"float32": [1e-30, 1e19, 1e37], "float64": [1e-300, 1e160, 1e300]}.items():
        run = Run(clip(sgd(learning_rate=1), limit), np.zeros(2, dtype), mode=mode, fused=fused)
        for size in sizes:
            limit.set_value(min(size, 1.0))
            run.params[0].set_value(np.zeros(2, dtype))
            assert_close(run.step([3 * size, 4 * size]) / min(size, 1), [-0.6, -0.8], 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("fused", [True, False])
def test_clip_of_the_largest_finite_gradient(dtype, fused):
    run = Run(clip(sgd(learning_rate=1), 1e-10), np.zeros(4, dtype), fused=fused)
    assert_close(run.step(np.full(4, np.finfo(dtype).max)), np.full(4, -0.5e-10), 1e-6)


def test_a_zero_norm(path):
    for limit in (1, 0):
        assert Run(clip(SGD, limit), [1, 1], **path).step([0, 0]).tolist() == [1, 1]


def test_the_norm_is_joint(path):
    assert_close(Run(clip(SGD), [1], [1], **path).step([3], [4]), [[0.94], [0.92]])


def test_clip_each_takes_each_norm(path):
    assert_close(Run(optrules.clip_each(SGD, 1), [1], [1], **path).step([3], [4]), [[0.9], [0.9]])


@pytest.mark.parametrize(
    "rule",
    [
        optrules.accumulate(optrules.adamw(learning_rate=0.1, weight_decay=0.1), 2),
        optrules.weight_decay(optrules.accumulate(ADAM, 2), 0.1),
    ],
    ids=repr,
)
def test_an_accumulating_call_moves_nothing(path, rule):
    run = Run(rule, 1, **path)
    assert run.step(1) == 1
    assert_close(run.step(3), 0.89, 1e-8)
    assert [x.get_value() for x in run.updates if (x.name or "").endswith(".t")] == [1]


def test_default_axes(path):
    assert_close(
        Run(max_norm(SGD, 1), np.ones((2, 1, 2, 2)), **path).step(np.zeros((2, 1, 2, 2))), 0.5
    )


@pytest.mark.parametrize("rule", [clip(nan_guard(SGD)), nan_guard(clip(SGD))], ids=repr)
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_guard_sees_through_clip(path, rule, bad):
    run = Run(rule, [1, 1], **path)
    assert run.step([bad, 1]).tolist() == [1, 1]
    assert run.state("nan_guard.skipped") == 1


@pytest.mark.parametrize("mode", [NUMBA, pytest.param("CVM", marks=[*C.marks, pytest.mark.slow])])
def test_a_plain_guard_survives_fast_math(mode, optimizing_numba):
    optimized = pytensor.config.gcc__cxxflags.replace("-O0", "")  # Which scripts/test passes.
    with pytensor.config.change_flags(gcc__cxxflags=optimized):
        run = Run(clip(nan_guard(SGD)), [1, 1], mode=mode, fused=False)
    for bad in ([np.nan, 1], [1, np.nan], [np.inf, 1]):
        assert run.step(bad).tolist() == [1, 1]
    assert_close(run.step([3, 4]), [0.94, 0.92])


@pytest.mark.parametrize(
    ("dtype", "bad"), [("float64", np.nan), ("float32", 1e21), ("float64", 1e155)]
)
def test_a_skip_does_not_count_as_a_step(path, dtype, bad):
    run = Run(nan_guard(ADAM), np.array(1, dtype), **path)
    assert run.step(bad) == 1
    assert_close(run.step(1), 0.9, 1e-6)


def test_a_skip_does_not_advance_a_schedule(path):
    run = Run(nan_guard(sgd(learning_rate=lambda k: 0.1 * 0.5**k)), 1, **path)
    assert_close([run.step(g) for g in (1, np.inf, 1)], [0.9, 0.9, 0.85])


@pytest.mark.parametrize("steps", [0, 0.4, -3])
def test_an_empty_phase_is_refused(steps):
    with pytest.raises(ValueError, match="steps"):
        optrules.schedules.cosine(0.1, steps)


def test_params_as_a_generator():
    p = pytensor.shared(np.ones(2))
    updates = clip(SGD)(3 * p[0] + 4 * p[1], (x for x in [p]))
    pytensor.function([], [], updates=updates)()
    assert_close(p.get_value(), [0.94, 0.92])


@pytest.mark.parametrize("mode", [NUMBA, C, "FAST_COMPILE", JAX])
def test_memory_layouts(mode):
    run = Run(ADAM, np.ones((2, 2)), mode=mode)
    g = np.array([[1.0, -1], [1, 1]])
    assert_close(run.step(np.asfortranarray(g)), [[0.9, 1.1], [0.9, 0.9]], 1e-8)
    start = np.array([[1.0, 2], [3, 4]])
    frozen = start.copy()
    frozen.flags.writeable = False
    for layout in (np.asfortranarray(start), np.repeat(start, 2, axis=1)[:, ::2], frozen):
        run.params[0].set_value(layout, borrow=True)
        assert_close(run.step(np.repeat(g, 2, axis=0)[::2]), start - 0.1 * g, 1e-8)
    assert (frozen == start).all()


@pytest.mark.parametrize("position", [0, 4, 9])
def test_an_empty_tensor(path, position):
    values = [np.ones(1)] * 9
    values.insert(position, np.ones(0))
    result = Run(clip(nan_guard(ADAM), 10), *values, **path).step(*values)
    assert_close(np.concatenate(result), np.full(9, 0.9), 1e-8)


def test_tasks_cover_a_tensor_past_32_bits():
    starts, stops = zip(*task_ranges(2**31 + 1), strict=True)
    assert (starts[0], stops[-1]) == (0, 2**31 + 1)
    assert starts[1:] == stops[:-1]
    assert all(start < stop for start, stop in zip(starts, stops, strict=True))


def test_a_config_round_trip(path):
    rule = optrules.from_config(json.loads(json.dumps(optrules.to_config(clip(SGD)))))
    assert_close(Run(rule, [1, 1], **path).step([3, 4]), [0.94, 0.92])


def test_adasecant_on_a_quadratic(path):
    run = Run(adasecant, [1, -2, 0.5], **path)
    seen = [run.step([1, 2, 4] * run.values[0]) for _ in range(10)]
    assert_close(seen[0], [0.8082316, -1.2328410, 0.1164289], 0, 1e-7)
    assert_close(seen[9], [0.0150964, -0.0781904, -0.0080532], 0, 1e-7)


def test_adasecant_stays_finite_on_a_constant_gradient():
    run = Run(adasecant, np.ones(3, "float32"))
    assert all(np.isfinite(run.step([1, 2, 3])).all() for _ in range(200))


@pytest.mark.parametrize("path", PATHS)
def test_a_huge_gradient_does_not_freeze_an_entry(path):
    run = Run(optrules.adam(beta2=0.99), np.zeros(1, "float32"), **path)
    run.step([1e20])
    assert_close(run.state("adam.v"), [1e38], 1e-5)
    assert run.step([1])[0] < -1.5e-3


def test_rounding_to_bfloat16_makes_no_nan():
    run = Run(optrules.low_precision(optrules.adam(beta1=0)), np.zeros(1000, "float32"))
    for size in (3.4e38, -3.4e38, 1):
        assert np.isfinite(run.step(np.full(1000, size))).all()
