"""Real fits, on whichever PyMC is installed."""

import sys

import numpy as np
import pytest
from harness import ROOT, assert_close, python

import optrules
from optrules import adam, advi, clip, metrics, nan_guard, plateau, state_dict
from optrules.schedules import cosine

pm = pytest.importorskip("pymc")
sys.path.append(str(ROOT / "benchmarks"))
from posteriors import PROBLEMS  # noqa: E402

pytestmark = pytest.mark.oldest
DATA = np.linspace(1, 3, 10)
QUIET = {"progressbar": False, "random_seed": 0}
SHORT = QUIET | {"compile_kwargs": {"mode": "FAST_COMPILE"}}


@pytest.fixture
def one_mean():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=DATA)
        yield model


def assert_near_the_posterior(approx, slack=0.1):
    assert_close(approx.mean.eval(mode="FAST_COMPILE"), DATA.sum() / 11, 0, slack * 11**-0.5)
    assert_close(approx.std.eval(mode="FAST_COMPILE"), 11**-0.5, slack)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        pytest.param("diabetes", 2000, marks=pytest.mark.slow_on_oldest),
        pytest.param("diabetes, raw inputs", 10_000, marks=pytest.mark.slow),
        pytest.param("diabetes, minibatches of 32", 10_000, marks=pytest.mark.slow),
        pytest.param("diabetes, full rank", 10_000, marks=pytest.mark.slow),
    ],
)
def test_advi_needs_no_tuning(name, steps):
    problem = PROBLEMS[name]()
    approx = pm.fit(steps, problem.method, problem.model, obj_optimizer=advi(steps), **QUIET)
    assert 0 < problem.score(approx) < 0.5


def test_refine_carries_the_state_and_the_schedule_on(one_mean):
    inference = pm.ADVI(random_seed=0)
    rule = clip(nan_guard(adam(learning_rate=cosine(0.05, 4000))), 100)
    inference.fit(2000, obj_optimizer=rule, progressbar=False)
    assert_close(metrics(inference)["learning_rate"], 0.025)
    inference.refine(2000, progressbar=False)
    assert metrics(inference)["step"] == 4000
    assert_near_the_posterior(inference.approx, 0.2)


def test_svgd(one_mean):
    np.random.seed(0)  # Where PyMC draws its particles.
    options = {"inf_kwargs": {"n_particles": 30}, **SHORT}
    assert_near_the_posterior(pm.fit(300, "svgd", obj_optimizer=advi(300), **options))
    assert_near_the_posterior(optrules.fit(300, "SVGD", **options))


def test_fit_gives_plateau_the_loss_and_callbacks_the_metrics(one_mean):
    rule = plateau(adam(learning_rate=0.1), patience=1, window=20)
    with pytest.raises(TypeError, match=r"use optrules\.fit"):
        pm.fit(1, obj_optimizer=rule)
    seen = []
    callbacks = [lambda approx, losses, i: seen.append((i, len(losses), metrics(approx)["step"]))]
    approx = optrules.fit(200, obj_optimizer=rule, callbacks=callbacks, **SHORT)
    assert seen == [(i, i, i) for i in range(1, 201)]
    means = approx.hist.reshape(-1, 20).mean(axis=1)
    drops = np.sum(means[1:] > np.minimum.accumulate(means)[:-1])
    assert drops > 0
    assert_close(metrics(approx)["learning_rate"], 0.1 * 0.5**drops)


def test_an_interrupted_fit_resumes_to_the_same_bits(tmp_path):
    def crash(approx, losses, i):
        if i == 47:
            raise MemoryError

    def fit(**options):
        with pm.Model():
            batch = pm.Minibatch(DATA, batch_size=3)
            pm.Normal("y", pm.Normal("mu", shape=3), 1, observed=batch, total_size=10)
            return optrules.fit(60, every=20, **SHORT, **options)

    wanted, path = state_dict(fit()), tmp_path / "fit.safetensors"
    with pytest.raises(MemoryError):
        fit(checkpoint=path, callbacks=[crash])
    for steps_left in (20, 0):
        approx = fit(checkpoint=path)
        assert len(approx.hist) == steps_left
        for name, value in state_dict(approx).items():
            assert value.tobytes() == wanted[name].tobytes()
    with pytest.raises(ValueError, match="was saved by nan_guard"):
        fit(checkpoint=path, obj_optimizer="adam")


def test_another_models_checkpoint_is_refused(tmp_path):
    def fit(names):
        with pm.Model():
            [pm.Normal(name) for name in names]
            optrules.fit(2, obj_optimizer="lbfgs", checkpoint=tmp_path / "fit", **SHORT)

    fit("ab")
    with pytest.raises(ValueError, match=r"a fit of a\[\], b\[\], but this model has b\[\], a"):
        fit("ba")


def fit_a_mean(path, data=DATA, prior=1, way="constant", family=None, steps=2, **options):
    with pm.Model():
        data, size = (pm.Data("data", data) if way == "shared" else data), None
        if way == "minibatch":
            data, size = pm.Minibatch(data, batch_size=1), len(data)
        mu = pm.Normal("mu", 0, prior)
        (family or pm.Normal)("y", mu, 1, observed=data, total_size=size)
        return optrules.fit(
            steps, obj_optimizer="sgd", checkpoint=path, verdict=False, **SHORT, **options
        )


@pytest.mark.parametrize("way", ["constant", "shared", "minibatch"])
def test_the_checkpoint_of_other_data_or_priors_is_refused(tmp_path, way):
    path = tmp_path / "fit"
    fit_a_mean(path, way=way)
    saved, one_row = path.read_bytes(), np.append(DATA[:-1], 3.01)
    for change, name in [
        ({"data": one_row if way == "minibatch" else DATA + 50}, "y"),
        ({"prior": 0.1}, "mu") if way == "constant" else ({"family": pm.Laplace}, "y"),
    ]:
        with pytest.raises(ValueError, match=rf"other data or another definition of {name}\."):
            fit_a_mean(path, way=way, **change)
    assert path.read_bytes() == saved
    assert len(fit_a_mean(path, DATA * (1 + 1e-15), way=way).hist) == 0  # Only rounding differs.


def test_a_fit_whose_callback_swaps_the_data_resumes(tmp_path):
    def swap(approx, losses, i):
        approx.model["data"].set_value(DATA + i)

    for steps, data in [(2, DATA), (3, DATA + 2)]:
        approx = fit_a_mean(tmp_path / "fit", data, way="shared", steps=steps, callbacks=[swap])
    assert (metrics(approx)["step"], len(approx.hist)) == (3, 1)


@pytest.mark.filterwarnings("error::optrules.ConvergenceWarning")
def test_a_fit_is_not_judged_on_the_one_batch_that_a_callback_left(tmp_path):
    def fit(steps):
        with pm.Model():
            batch = pm.Data("batch", [9.0])
            pm.Normal("y", pm.Normal("mu", 0, 100, initval=9), 1, observed=batch, total_size=100)
            swap = [lambda _, __, i: batch.set_value([9.0 if i in (1, 40) else 0.0])]
            options = {"obj_optimizer": "sgd(lr=0.1)", "checkpoint": tmp_path / "fit"}
            return optrules.fit(steps, callbacks=swap, **options, **SHORT)

    assert fit(1).params[0].get_value() > 8
    assert abs((approx := fit(40)).params[0].get_value()) < 1
    assert "reliable" not in metrics(approx)


def test_minibatches_with_an_initial_value_get_a_verdict_on_the_final_data():
    with pm.Model() as model:
        data, mu = pm.Data("data", DATA + 100), pm.Normal("mu", initval=2)
        pm.Normal("y", mu, 1, observed=pm.Minibatch(data, batch_size=3), total_size=10)
        options = {"obj_optimizer": "sgd(lr=0)", "callbacks": [lambda *_: data.set_value(DATA)]}
        with pytest.warns(optrules.ConvergenceWarning, match="has not converged"):
            approx = optrules.fit(1, **options, **SHORT)
    assert -30 < metrics(approx)["elbo"] < -10
    assert model.initial_point()["mu"] == 2


@pytest.mark.filterwarnings("error::optrules.ConvergenceWarning")
@pytest.mark.parametrize("way", ["scaled by hand", "sized by hand"])
def test_a_model_that_holds_only_for_a_minibatch_gets_no_verdict(way):
    with pm.Model():
        mu, batch = pm.Normal("mu"), pm.Minibatch(DATA, batch_size=2)
        if way == "scaled by hand":
            pm.Potential("y", -5 * ((batch - mu) ** 2).sum() / 2)
        else:
            means = (mu * np.ones((2, 4)))[np.arange(2), batch.astype("int64")]
            pm.Normal("y", means, 1, observed=batch, total_size=10)
        assert "reliable" not in metrics(optrules.fit(1, obj_optimizer="sgd", **SHORT))


def test_a_heavy_tailed_deterministic_does_not_spoil_an_exact_fit():
    with pm.Model():
        pm.Deterministic("inverse", 1 / pm.Normal("x", shape=4))
        options = {"start_sigma": {"x": np.ones(4)}, "obj_optimizer": "sgd(lr=0)"}
        assert metrics(optrules.fit(1, **options, **SHORT))["reliable"]


def test_a_resumed_fit_that_gets_worse_is_put_back(one_mean, tmp_path):
    options = {"obj_optimizer": "sgd(lr=0.25)", "checkpoint": tmp_path / "fit", "verdict": False}
    wanted = optrules.fit(1, **options, **SHORT).params[0].get_value()
    with pytest.warns(optrules.ConvergenceWarning, match="lowered the ELBO"):
        approx = optrules.fit(8, **options, **SHORT)
    assert_close(approx.params[0].get_value(), wanted, 0)


def test_tolerance_is_in_nats_with_minibatches_too():
    def steps(tolerance):
        # All rows are alike and the fit stands still, so only the draws of mu move the ELBO.
        with pm.Model():
            batch = pm.Minibatch(np.zeros(10_000), batch_size=100)
            pm.Normal("y", pm.Normal("mu"), 1, observed=batch, total_size=10_000)
            options = {"start_sigma": {"mu": 0.1}, "obj_optimizer": "sgd(lr=0)", "verdict": False}
            return len(optrules.fit(1001, tolerance=tolerance, **options, **SHORT).hist)

    # The ELBO's SD is 10,000 * 0.1**2 / sqrt(2), which leaves 3.2 nats in a mean of 500.
    assert steps(1) == 1001
    assert steps(20) < 1001


def test_fit_draws_afresh_without_a_score(one_mean):
    fits = [optrules.fit(30, obj_optimizer="sgd", score=x, **SHORT) for x in (False, False)]
    assert_close(*(x.params[0].get_value() for x in fits), 0)
    inference, seen = pm.ADVI(), []
    still = clip(optrules.sgd(learning_rate=0))
    note = [lambda approx, *_: seen.append(metrics(approx)["grad_norm"])]
    optrules.fit(5, inference, obj_optimizer=still, score=False, callbacks=note, **SHORT)
    assert len(set(seen)) == 5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_guarded_fit_outlives_a_nan_loss():
    with pm.Model():
        pm.Potential("root", pm.math.sqrt(pm.Normal("x") + 0.5))
        approx = optrules.fit(100, **SHORT)
    assert 0 < metrics(approx)["skipped"] == np.isinf(approx.hist).sum()
    with pm.Model(), pytest.raises(FloatingPointError, match="skipped every step"):
        pm.Potential("missing", pm.Normal("x") * np.nan)
        optrules.fit(5, **SHORT)


def test_fit_refuses_bad_input(one_mean, tmp_path):
    for options, message in [
        ({"obj_optimizer": pm.adam}, "optrules.compat"),
        ({"method": "adv"}, "Did you mean 'advi'"),
        ({"checkpoint": tmp_path / "none" / "file"}, "no folder"),
        ({"every": 0}, "every must be 1 or more"),
    ]:
        with pytest.raises((TypeError, ValueError, OSError), match=message):
            optrules.fit(**options)


def test_pymc_is_optional():
    script = "import sys, optrules; optrules.advi(); print('pymc' in sys.modules)"
    assert python("-c", script) == "False\n"


def test_an_approximation_reports_the_rule_that_ran_last(one_mean):
    inference, plain = pm.ADVI(), {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    approx = optrules.fit(3, inference, obj_optimizer="sgd", **plain)
    inference.fit(5, obj_optimizer=adam, **plain)
    assert metrics(approx) == metrics(inference) == {"step": 5, "learning_rate": 0.001}
    inference.fit(1, obj_optimizer=pm.adam, **plain)
    with pytest.raises(TypeError, match="last fitted with another library's rule"):
        metrics(approx)
