"""What is particular to each wrapper, beyond its NumPy model."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import JAX, NUMBA, PATHS, PYTHON, Run, assert_close, normal

import optrules
from optrules import adam, averaged, ema, gradient_noise, nan_guard, running_average, sgd

SGD, PLAIN = sgd(learning_rate=0.1), sgd(learning_rate=1)


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


CLIPPERS = [
    "clip_each(R, 0)",
    "clip_each(R, 1)",
    "clip_value(R, 1)",
    "clip_adaptive(R)",
    "normalize(R)",
]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("text", CLIPPERS)
def test_a_guard_sees_through_every_clip(text, fused):
    run = Run(optrules.from_config(text.replace("R", "nan_guard(sgd)")), [1, 1], fused=fused)
    for bad in ([np.inf, 1], [np.nan, 1], [-np.inf, 0]):
        assert_close(run.step(bad), [1, 1], 0)
    assert_close(run.step([0, 0]), [1, 1], 0)
    assert run.state("nan_guard.skipped") == 3


def test_clip_update_hides_no_fault(path):
    assert Run(optrules.clip_update(SGD, 1), [1, 1], **path).step([np.inf, 50]).tolist() == [
        -np.inf,
        0,
    ]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", 2.0**-149), ("float32", 2.0**125), ("float64", 5e-324), ("float64", 4e307)],
)
def test_unit_norms_of_extreme_values(dtype, size, fused):
    extreme = np.array([3 * size, 4 * size], dtype)
    assert_close(
        Run(optrules.normalize(PLAIN), 0 * extreme, fused=fused).step(extreme), [-0.6, -0.8], 1e-6
    )
    assert_close(Run(optrules.unit_norm(SGD), extreme, fused=fused).step([0, 0]), [0.6, 0.8], 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("text", "holds"),
    [
        (
            "unit_norm(sgd)",
            lambda x: np.allclose(np.linalg.norm(x[1:], axis=1), 1) and not x[0].any(),
        ),
        ("box(sgd, -0.5, 0.25)", lambda x: (x.min(), x.max()) == (-0.5, 0.25)),
        ("non_negative(sgd)", lambda x: x.min() == 0),
        ("lower_triangular(sgd)", lambda x: not np.triu(x, 1).any()),
        ("simplex(sgd)", lambda x: x.min() == 0 and np.allclose(x.sum(axis=1), 1)),
    ],
)
def test_a_projection_holds_from_far_away_and_then_keeps_every_bit(text, holds, dtype, path):
    start = normal(0, [(30, 200)], dtype)[0] * np.logspace(-3, 12, 30, dtype=dtype)[:, None]
    start[0] = 0
    run = Run(optrules.from_config(text), start, **path)
    first = run.step(0 * start)
    assert holds(first)
    np.testing.assert_array_equal(run.step(0 * start), first)


def test_project(path):
    run = Run(optrules.project(SGD, lambda x: (x + x.T) / 2, only="a"), np.eye(2), [1], **path)
    assert_close(run.step([[0, 2], [0, 0]], [1]), [[[1, -0.1], [-0.1, 1]], [0.9]])


def test_eve_has_one_d_and_survives_a_bad_loss(path):
    run = Run(optrules.eve(beta3=0.5), [1, 1], [1], **path)
    for loss in (np.nan, 4, 1, np.inf, 2):
        run.step([1, 1], [1], loss=loss)
    assert_close(run.state("eve.d"), np.array([1.5]))


def test_plateau_matches_optax():
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    losses = np.r_[
        np.linspace(3, 1, 9), 1 + np.random.default_rng(0).random(30), np.linspace(1, 0, 9)
    ]
    run, before = Run(optrules.plateau(PLAIN, 0.5, 2, 3, min_scale=0.1), 0), 0
    with jax.enable_x64():
        peer = optax.contrib.reduce_on_plateau(0.5, 2, accumulation_size=3, min_scale=0.1)
        state, update = peer.init(np.zeros(())), jax.jit(peer.update)
        for loss in losses:
            scale, state = update(np.ones(()), state, value=loss)
            assert_close(before - (before := run.step(1, loss=loss)), scale, 1e-6)
    assert_close(run.state("plateau.scale"), 0.1)


def test_plateau_scales_the_steps_of_a_foreign_rule():
    run = Run(optrules.plateau(lambda g, p: {p[0]: p[0] - g[0]}, patience=1, window=1), 0)
    assert [run.step(1, loss=x) for x in (1, np.nan, 1, 1)] == [-1, -2, -2.5, -2.75]


@pytest.mark.parametrize("mode", [PYTHON, NUMBA, JAX])
def test_noise_is_fresh_normal_and_fades(mode):
    zeros = np.zeros(40_000, "float32")
    run, draws = Run(gradient_noise(PLAIN, eta=4, seed=1), zeros, zeros, mode=mode), []
    for t in (1, 2, 3):
        before = run.values
        draws += [
            (a - b) * (1 + t) ** 0.275 / 2
            for a, b in zip(before, run.step(zeros, zeros), strict=True)
        ]
    assert_close(np.cov(draws), np.eye(6), 0, 0.03)
    assert_close(np.mean(np.power(draws, 4)), 3, 0.03)


def test_noise_follows_its_seed_and_waits_for_a_guard():
    def ends(seed, grads):
        run = Run(nan_guard(gradient_noise(PLAIN, seed=seed)), [0, 0])
        return [run.step([g, 0]).tolist() for g in grads][-1]

    assert ends(5, [0, 0]) == ends(5, [0, np.nan, 0]) != ends(6, [0, 0])
    assert ends(None, [0]) != ends(None, [0])


def test_relative_noise(path):
    small, large = np.zeros(30_000), np.full(10_000, 2.0)
    a, b = Run(gradient_noise(PLAIN, relative=0.5), small, 0 * large, **path).step(small, large)
    assert_close([a.std(), b], [0.5, -2], 0.03)


def test_variance_reduction_keeps_the_mean_and_cuts_the_variance():
    run, rng = Run(optrules.variance_reduction(PLAIN), np.zeros(20_000)), np.random.default_rng(0)
    for _ in range(100):
        before = run.values[0]
        passed = before - run.step(rng.normal(1, 1, 20_000))
    assert_close([passed.mean(), passed.var()], [1, 0.23], 0, 0.02)


def test_variance_reduction_outlasts_a_bad_gradient(path):
    run = Run(optrules.variance_reduction(nan_guard(SGD)), [1, 1], **path)
    assert_close([run.step([g, 1])[0] for g in (1, np.nan, 1, 1)], [0.9, 0.9, 0.8, 0.7])


@pytest.mark.parametrize(
    ("mode", "fused"), [(NUMBA, True), (PYTHON, False), pytest.param("JAX", True, marks=JAX.marks)]
)
def test_mean_normalize(mode, fused):
    values = normal(0, [(3, 2), (4, 2), (2,)])
    w, u, b = params = [pytensor.shared(x) for x in values]
    x, h, mask, grads = pt.dtensor3(), pt.dmatrix(), pt.bmatrix(), normal(1, [(3, 2), (4, 2), (2,)])
    rule = optrules.mean_normalize(SGD, [(x, w, b, mask), (h, u, b)], decay=0.25)
    step = pytensor.function([x, h, mask], [], updates=rule(grads, params, fused=fused), mode=mode)
    means = [None, None]
    for seed, kept in enumerate([[[1, 0], [1, 1]], [[0, 0], [0, 0]], [[0, 1], [0, 0]]]):
        xs, hs = normal(seed, [(2, 2, 3), (5, 4)])
        step(xs, hs, np.array(kept, "int8"))
        values[2] = values[2] - 0.1 * grads[2]
        for i, rows in enumerate([xs[np.array(kept, bool)], hs]):
            if len(rows):
                means[i] = 0.25 * means[i] + 0.75 * rows.mean(0) if seed else rows.mean(0)
            changed = grads[i] - np.outer(means[i], grads[2])
            values[i], values[2] = values[i] - 0.1 * changed, values[2] + 0.1 * changed.T @ means[i]
        assert_close([p.get_value() for p in params], values)


@pytest.mark.parametrize(
    ("before", "after", "samples"),
    [
        ("swa(sgd(lr=1))", "swa(sgd(lr=1), every=3)", [1, 2, 3, 4, 6, 9]),
        ("sgd(lr=1)", "swa(sgd(lr=1), start=2)", [7, 8, 9]),
    ],
)
def test_swa_may_be_added_or_changed_at_a_resume(before, after, samples):
    first, second = (Run(optrules.from_config(x), 0.0) for x in (before, after))
    for _ in range(4):
        first.step(-1)
    optrules.load_state_dict(second.updates, optrules.state_dict(first.updates), strict=False)
    for _ in range(5):
        second.step(-1)
    with optrules.averaged(second.updates):
        assert_close(second.params[0].get_value(), np.mean(samples))


def test_a_prodigy_group_may_be_unfrozen():
    params = [pytensor.shared(np.ones(2), name) for name in ("body", "head")]
    rule, loss = (
        optrules.partition({"body": optrules.prodigy}, optrules.adam),
        pt.add(*params).sum(),
    )
    frozen, free = optrules.freeze(rule, only="body")(loss, params), rule(loss, params)
    pytensor.function([], updates=frozen, mode="FAST_COMPILE")()
    optrules.load_state_dict(free, optrules.state_dict(frozen), strict=False)
    pytensor.function([], updates=free, mode="FAST_COMPILE")()
    assert_close(1 - params[0].get_value(), np.full(2, 1e-6), 1e-3)


def test_averaged_swaps_in_the_corrected_average_and_back(path):
    run = Run(ema(optrules.accumulate(nan_guard(SGD), 2), 0.5, only="a"), [1, 1], [1], **path)
    for grad, average in [(1, 1), (1, 0.9), (np.nan, 0.9), (1, 0.9), (1, 0.9), (1, 2.5 / 3)]:
        live, before = run.step([grad, grad], [grad]), run.bits()
        for holder in (run.updates, dict(run.updates), run.function):
            with averaged(holder):
                assert_close(run.values, [average, live[1]])
            assert run.bits() == before
    with pytest.raises(KeyError), averaged(run.updates):
        raise KeyError
    assert run.bits() == before


def test_averaged_takes_the_outermost_average_even_after_pickling():
    run = Run(optrules.lookahead(SGD, 2), 1)
    for slow in (1, 0.9, 0.9, 0.8):
        run.step(1)
        with averaged(run.updates):
            assert_close(run.values[0], slow)
    run = Run(ema(optrules.lookahead(SGD, 2), 0), 1)
    run.step(1)
    copy = pickle.loads(pickle.dumps(run.function))
    with averaged(copy):
        assert [x.get_value() for x in copy.get_shared() if x.name == "a"] == [0.9]
    for holder, error in [
        (Run(adam, 1).updates, "keep no average"),
        (ema(adam), "no optrules state"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error), averaged(holder):
            pass


@pytest.mark.parametrize("mode", [PYTHON, JAX])
@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [2, 3, 3, 4, 6]),
        ({"decay": 0.5}, [6, 5, 5, 5.5, 8.75]),
        ({"decay": lambda k: k / (k + 1)}, [2, 3, 3, 4, 6]),
        ({"every": 2}, [10, 3, 3, 3, 6]),
        ({"decay": 0.5, "every": 2}, [10, 5, 5, 5, 8.75]),
    ],
)
def test_running_average(mode, options, wanted):
    mean, x, when = pytensor.shared(np.full(2, 10, "float32")), pt.dvector(), pt.iscalar()
    step = pytensor.function(
        [x, when], [], updates=running_average(mean, x, when=when, **options), mode=mode
    )
    for value, expected in zip([2, 4, np.nan, 6, 12], wanted, strict=True):
        step(np.full(2, value, "float64"), np.int32(np.isfinite(value)))
        assert mean.get_value().dtype == "float32"
        assert_close(mean.get_value(), expected, 1e-6)


def test_running_average_takes_a_plain_condition():
    mean = pytensor.shared(1.0)
    assert [running_average(mean, 3, when=x)[mean].eval(mode=PYTHON) for x in (False, True)] == [
        1,
        3,
    ]


def test_running_average_checks_its_arguments():
    mean = pytensor.shared(np.zeros(2), "mean")
    for args, options, error in [
        ((np.zeros(2), mean), {}, "not a shared variable"),
        ((mean, pt.dscalar()), {}, r"must have shape \(2,\)"),
        ((mean, np.zeros(3)), {}, r"must have shape \(2,\)"),
        ((mean, mean), {"decay": 1}, "decay must be"),
        ((mean, mean), {"every": 0}, "every must be"),
        ((mean, mean), {"when": mean > 0}, "when must be a scalar"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            running_average(*args, **options)
