"""`approximate`, against posteriordb's references and closed forms."""

import sys
import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import ROOT, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import optrules
from optrules import ConvergenceWarning, approximate
from optrules.minimizing.convergence import Progress
from optrules.variational import chains, nuts
from optrules.variational.ascent import Ascent

pm = pytest.importorskip("pymc")
sys.path.append(str(ROOT / "benchmarks"))
from large_models import many_groups, many_rows  # noqa: E402
from real_models import POSTERIORS, REFERENCES, build, compare, group_effects  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::optrules.ConvergenceWarning")
QUIET = {"progressbar": False, "random_seed": 0}
# For what takes too few gradients to repay compiling.
QUICK = {**QUIET, "compile_kwargs": {"mode": "FAST_COMPILE"}}
GAUSSIAN = {**QUICK, "max_draws": 0}


def assert_right(posterior, reference):
    error, ratio = compare(posterior, reference)
    assert error < 0.25
    assert 0.8 < ratio < 1.25


@pytest.mark.parametrize(
    "name",
    [
        "radon_like",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in sorted({*POSTERIORS, "logistic_centred", "hsgp", "horseshoe", "stoch_vol"})
        ),
    ],
)
def test_it_matches_the_reference(name):
    posterior = approximate(build(name), **QUIET).posterior
    assert_right(posterior, REFERENCES[name])
    assert posterior.attrs["converged"] == posterior.attrs["reliable"] == 1
    assert posterior.attrs["method"].startswith("NUTS")


def test_chains_that_crawl_start_again_from_a_new_fit(monkeypatch):
    diagnose, run_nuts, targets = chains.diagnose, chains.run_nuts, []

    def slow_at_first(*draws):
        found = diagnose(*draws)
        return found._replace(size=found.size / 100) if len(targets) == 1 else found

    monkeypatch.setattr(chains, "diagnose", slow_at_first)
    monkeypatch.setattr(
        chains, "run_nuts", lambda x, *rest: targets.append(x) or run_nuts(x, *rest)
    )
    assert_right(approximate(build("radon_like"), **QUIET).posterior, REFERENCES["radon_like"])
    assert len(set(targets)) == 2


@pytest.mark.parametrize(("depth", "depths"), [(3, [3]), (1, [1, 10])])
def test_short_paths_are_kept_only_if_they_mix(monkeypatch, depth, depths):
    run_nuts, seen = chains.run_nuts, []
    monkeypatch.setattr(chains, "_first_depth", lambda _: depth)
    monkeypatch.setattr(chains, "run_nuts", lambda *x: seen.append(x[2].max_depth) or run_nuts(*x))
    with pm.Model():
        pm.Normal("x", 3, 2, shape=100)
        posterior = approximate(**QUICK).posterior
    assert_right(posterior, {"x": {"mean": np.full(100, 3), "sd": np.full(100, 2)}})
    assert list(dict.fromkeys(seen)) == depths


@pytest.mark.parametrize(("most", "advice"), [(2000, "Raise max_draws"), (6000, "even with small")])
def test_the_advice_on_divergences_fits_the_steps_that_were_tried(monkeypatch, most, advice):
    def diverging(*args, run_nuts=chains.run_nuts):
        draws = run_nuts(*args)
        draws["diverging"][:, ::50] = True
        return draws

    monkeypatch.setattr(chains, "run_nuts", diverging)
    with pm.Model(), pytest.warns(ConvergenceWarning, match=advice):
        pm.Normal("x")
        approximate(max_draws=most, **QUICK)


def squared():
    pm.Normal("y", pm.Normal("x", 0.5, 5) ** 2, 1, observed=[9, 9.2, 8.8])


@pytest.mark.parametrize(
    ("define", "mean", "sd"),
    [
        (squared, 0.18, 2.99),
        pytest.param(
            lambda: pm.NormalMixture("x", [0.3, 0.7], [-5, 5], 1), 2, 4.69, marks=pytest.mark.slow
        ),
    ],
)
def test_each_mode_gets_its_weight(define, mean, sd):
    with pm.Model():
        define()
        posterior = approximate(**QUIET).posterior
    assert posterior.attrs["modes"] == 2
    assert_close(posterior["x"].values.mean(), mean, 0, 0.1 * sd)
    assert_close(posterior["x"].values.std(), sd, 0.05)


@pytest.mark.slow
def test_heavy_tails_are_reached():
    with pm.Model():
        pm.StudentT("x", nu=3)
        draws = approximate(draws=4000, **QUIET).posterior["x"].values
    assert_close(np.quantile(abs(draws), 0.95), 3.182, 0.15)


@pytest.mark.slow
def test_a_centred_funnel():
    with pm.Model():
        pm.Normal("v", 0, pt.exp(pm.Normal("x", 0, 3) / 2), shape=9)
        assert_right(approximate(**QUIET).posterior, {"x": {"mean": 0, "sd": 3}})


@pytest.mark.parametrize("centre", [0, 3])
@pytest.mark.slow
def test_an_angle(centre):
    with pm.Model():
        pm.VonMises("angle", centre, 2)
        angles = approximate(**QUIET).posterior["angle"].values
    assert_close(np.exp(1j * (angles - centre)).mean().real, special.i1(2) / special.i0(2), 0.06)
    assert abs(np.sin(angles - centre).mean()) < 0.08


@pytest.mark.slow
def test_a_wall_of_nan_is_reported_at_once():
    x = np.linspace(-2, 2, 12)
    with pm.Model(), pytest.warns(ConvergenceWarning, match="diverged.*not finite"):
        pm.Bernoulli("y", pm.math.invprobit(pm.Normal("a", 0, 10) * x), observed=x > 0)
        approximate(**QUIET)


def test_a_start_with_no_gradient_a_statistics_name_and_a_random_deterministic():
    beacons = np.array([[0, 0], [5, 0], [0, 5]])
    with pm.Model(coords={"axis": ["x", "y"]}):
        at = pm.Normal("diverging", 0, 5, dims="axis")
        pm.Deterministic("noisy", at + pm.Normal.dist())
        pm.Normal("d", pt.sqrt(((at - beacons) ** 2).sum(1)), 0.3, observed=[2.8, 3.6, 3.6])
        first, second = (approximate(**GAUSSIAN).posterior for _ in range(2))
        with pytest.raises(ValueError, match="initvals names 'at'"):
            approximate(initvals={"at": [1, 1]})
    assert_close(first["diverging"].values.mean(), 2, 0.05)
    assert_close(first["noisy"].values, second["noisy"].values, 0)


@pytest.mark.parametrize(("make", "method"), [(many_rows, "Gaussian"), (many_groups, "NUTS")])
@pytest.mark.slow
def test_large_models(make, method):
    model, reference = make()
    posterior = approximate(model, **QUIET).posterior
    assert_right(posterior, reference)
    assert posterior.attrs["method"].startswith(method)
    assert posterior.attrs["reliable"]


@pytest.mark.oldest
def test_pymcs_nuts_stands_in_for_nutpie(monkeypatch):
    monkeypatch.setattr(nuts, "find_spec", lambda name: None)
    settings, rng = nuts.NutsSettings(50, 300), np.random.default_rng(0)

    def gamma(z):
        return 3 * z[0] - np.exp(z[0]), 3 - np.exp(z)

    draws = nuts.run_nuts(gamma, np.zeros((2, 1)), settings, rng, False, lambda: None)
    assert draws["z"].shape == (2, 300, 1) and not draws["diverging"].any()
    assert_close([np.exp(draws["z"]).mean(), np.exp(draws["z"]).std()], [3, 3**0.5], 0.2)


def test_too_few_draws_warn_of_the_cause_and_none_give_the_gaussian():
    with pm.Model():
        pm.Gamma("x", 2, 1)
        with pytest.warns(ConvergenceWarning, match="for x.*Raise max_draws"):
            capped = approximate(draws=100, max_draws=100, **QUICK).posterior.attrs
        quick = approximate(**GAUSSIAN).posterior.attrs
    assert capped["method"].startswith("NUTS") and quick["method"] == "Gaussian"
    assert not capped["reliable"] and not quick["reliable"]


class Normal:
    def __init__(self, mean, root):
        self.mean, self.root, self.start, self.evaluations = mean, root, 0 * mean, 0

    def at(self, point):
        return [x[0] for x in self(point[None])]

    def __call__(self, points):
        self.evaluations += len(points)
        z = (points - self.mean) @ self.root.T
        return -(z**2).sum(axis=1) / 2, -z @ self.root


@settings(max_examples=25)
@given(st.integers(1, 30), st.integers(0, 99), st.integers(0, 6))
def test_a_gaussian_is_found_exactly_in_any_units(size, seed, decades):
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-decades, decades, size)
    root = (np.eye(size) + 3 * rng.standard_normal((size, size))) / units
    density = Normal(10 * units * rng.standard_normal(size), root)
    ascent = Ascent(density, np.arange(size), rng, Progress(False))
    ascent.run()
    assert ascent.converged
    assert density.evaluations <= 5000
    assert abs(root @ (ascent.q.mean - density.mean)).max() < 0.1
    assert_close(np.linalg.svd(root @ ascent.q.columns)[1], 1, 0.1)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_model_in_other_units(unit):
    data = POSTERIORS["mesquite"]["data"]
    x = np.column_stack([np.ones(46), data["diam1"], np.array(data["diam2"]) / unit])
    y = np.array(data["weight"]) * unit
    with pm.Model():
        pm.Normal("y", x @ pm.Flat("beta", shape=3), pm.HalfFlat("sigma"), observed=y)
        posterior = approximate(**GAUSSIAN).posterior
    inverse = np.linalg.pinv(x / abs(x).max(axis=0)) / abs(x).max(axis=0)[:, None]
    variance = np.sum((y - x @ inverse @ y) ** 2) / (46 - 3 - 3)  # Of Student's t.
    exact = {"mean": inverse @ y, "sd": np.sqrt(variance * (inverse**2).sum(axis=1))}
    assert_right(posterior, {"beta": exact})


@pytest.mark.oldest
def test_the_result_is_like_that_of_pm_sample(tmp_path):
    import arviz

    with pm.Model(coords={"place": ["north", "south"], "row": range(40)}) as model:
        x = pm.Data("x", np.arange(40) % 2, dims="row")
        level, sigma = pm.Normal("level", 0, 10, dims="place"), pm.HalfNormal("sigma")
        pm.Deterministic("gap", level[1] - level[0])
        pm.Normal("y", level[x], sigma, observed=np.sin(np.arange(40)), dims="row")
    found = approximate(model, **QUIET)
    assert type(found) is type(pm.sample_prior_predictive(1, model=model))
    assert "prior" not in found and "prior_predictive" not in found
    posterior = found.posterior
    assert set(posterior.data_vars) == {"level", "sigma", "gap"}
    assert dict(posterior["level"].sizes) == {"chain": 4, "draw": 250, "place": 2}
    assert_close(posterior["gap"].values, posterior["level"].diff("place").values[..., 0])
    assert (posterior["sigma"].values > 0).all()
    assert_close(found.observed_data["y"].values, np.sin(np.arange(40)))
    assert float(arviz.summary(found).loc["level[south]", "r_hat"]) < 1.03
    if hasattr(arviz, "diagnose"):
        assert not arviz.diagnose(found, rhat_max=1.03, show_diagnostics=False)
    with model, pytensor.config.change_flags(mode="FAST_COMPILE"):
        pm.compute_log_likelihood(found, progressbar=False, compile_kwargs=QUICK["compile_kwargs"])
        some = found.isel(draw=slice(5))
        predicted = pm.sample_posterior_predictive(some, **QUICK).posterior_predictive
    assert predicted["y"].shape == (4, 5, 40)
    assert np.isfinite(arviz.loo(found, pointwise=True).pareto_k).all()
    found.to_netcdf(tmp_path / "fit.nc")
    assert arviz.from_netcdf(tmp_path / "fit.nc").posterior.attrs["reliable"] == 1


def test_a_seed_gives_the_same_draws_and_var_names_chooses_among_them():
    with pm.Model():
        pm.Deterministic("wide", pm.Normal("x") * np.ones(100_000))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            options = {"draws": 30, "max_draws": 40, **QUICK}
            whole, part = approximate(**options), approximate(var_names=["x"], **options)
        with pytest.raises(ValueError, match="no unobserved variable 'X'"):
            approximate(var_names=["X"])
    assert set(part.posterior.data_vars) == {"x"}
    assert whole.posterior["wide"].shape == (3, 10, 100_000)
    assert_close(part.posterior["x"].values, whole.posterior["x"].values, 0)


def test_the_elbo_of_a_conjugate_model_is_its_evidence():
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), 1, observed=2.0)
        attrs = approximate(**GAUSSIAN).posterior.attrs
    assert_close(attrs["elbo"], -np.log(4 * np.pi) / 2 - 1, 0, 0.01)
    assert attrs["pareto_k"] < 0.7


@pytest.mark.parametrize("groups", [1000, 10_000])
@pytest.mark.slow
def test_correlated_coefficients_among_many_group_effects(groups):
    model, sd = group_effects(groups)
    posterior = approximate(model, progressbar=False, random_seed=0).posterior
    assert_close(posterior["beta"].values.std(axis=(0, 1)), sd, 0.2)


def test_a_nan_density_shortens_the_step():
    with pm.Model():
        x = pm.Flat("x", initval=30.0)
        pm.Potential("gamma", 99 * pt.log(x) - 100 * x)
        draws = approximate(**GAUSSIAN).posterior["x"].values
    assert_close([draws.mean(), draws.std()], [1, 0.1], 0.1)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: pm.Poisson("n", pm.HalfNormal("rate")), "discrete: n"),
        (lambda: pm.Normal("y", pm.Normal("a") + 0 * pm.Flat("b"), observed=1.0), "improper.* b "),
        (lambda: pm.Normal("y", pm.Normal("a") * np.array([1, np.nan]), observed=[1, 2]), "NaN"),
        (lambda: pm.Exponential("y", pm.Normal("a", -1), observed=1.0), "at the start, for y"),
        (lambda: pm.HalfFlat("a"), "improper.* a "),
        (lambda: pm.Normal("y", pm.Flat("a") + pm.Flat("b"), observed=[1.0, 2.0]), "improper"),
        (
            lambda: pm.Bernoulli("y", logit_p=pm.Flat("a") * np.r_[-1, 1], observed=[0, 1]),
            "improper",
        ),
        (lambda: None, "at least one free variable"),
        (
            lambda: pm.Normal(
                "y", pm.Normal("a"), observed=pm.Minibatch(np.ones(9), batch_size=2), total_size=9
            ),
            "optrules.fit",
        ),
    ],
)
def test_a_model_that_it_cannot_fit_is_refused(define, message):
    with pm.Model():
        define()
        with pytest.raises(ValueError, match=message):
            approximate(**QUICK)


@pytest.mark.parametrize("stage", [(Ascent, "_average"), (nuts, "wait"), (chains, "diagnose")])
def test_ctrl_c_returns_the_fit_so_far(monkeypatch, stage):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(*stage, interrupt)
    with pm.Model(), pytest.warns(ConvergenceWarning, match="interrupted"):
        pm.Normal("mu", 50, 2)
        posterior = approximate(draws=200, max_draws=200, **QUICK).posterior
    assert not posterior.attrs["reliable"]
    assert abs(posterior["mu"].values.mean() - 50) < 1


def fitted(name, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        approx = optrules.fit(*args, model=build(name), random_seed=1, progressbar=False, **options)
    return approx, [str(x.message) for x in caught if x.category is ConvergenceWarning]


def error_of_means(approx, name):
    ordering, mean = approx.groups[0].ordering, approx.groups[0].shared_params["mu"].get_value()
    known = REFERENCES[name]
    return max(
        abs((mean[ordering[x][1]] - known[x]["mean"]) / known[x]["sd"]).max()
        for x in known.keys() & ordering.keys()
    )


@pytest.mark.slow
def test_full_rank_advi_works_past_22_unknowns():
    approx, messages = fitted("diamonds", method="fullrank_advi")
    assert error_of_means(approx, "diamonds") < 0.25
    assert not messages


@pytest.mark.slow
def test_a_fit_that_is_too_short_says_so():
    approx, messages = fitted("logearn_interaction", 2000, "fullrank_advi")
    assert error_of_means(approx, "logearn_interaction") < 0.25 or "not converged" in messages[0]
    assert optrules.metrics(approx)["reliable"] == (not messages)


@pytest.mark.slow
def test_mean_field_says_when_it_cannot_hold_the_posterior():
    approx, (message,) = fitted("kilpisjarvi")
    assert "Mean-field cannot hold this posterior" in message
    assert optrules.metrics(approx).keys() >= {"converged", "reliable", "elbo", "pareto_k"}


@pytest.mark.slow
def test_a_longer_fit_is_never_worse(tmp_path):
    elbos = [
        optrules.metrics(fitted("slopes", n, checkpoint=tmp_path / "fit")[0])["elbo"]
        for n in (10_000, 20_000)
    ]
    assert elbos[1] > elbos[0] - 1


@pytest.mark.oldest
@pytest.mark.slow_on_oldest
def test_fit_stops_when_the_elbo_has_settled():
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), 1, observed=np.linspace(1, 3, 10))
        approx = optrules.fit(20_000, tolerance=0.1, **QUICK)
    assert optrules.metrics(approx)["step"] < 5000
    assert optrules.metrics(approx)["reliable"]
    assert_close(approx.params[0].get_value(), 20 / 11, 0, 0.05)


def test_bambi_predicts_from_the_result():
    bambi, pandas = pytest.importorskip("bambi"), pytest.importorskip("pandas")
    x = np.linspace(0, 9, 40)
    model = bambi.Model("y ~ x", pandas.DataFrame({"x": x, "y": 5 + 2 * x + np.sin(9 * x)}))
    found = approximate(model, **GAUSSIAN)
    alone = approximate(model, var_names=["Intercept"], **GAUSSIAN).posterior
    assert_close(alone["Intercept"].values, found.posterior["Intercept"].values, 0)
    predicted = model.predict(found, data=pandas.DataFrame({"x": [0.0, 10]}), inplace=False)
    groups = [x for x in ("predictions", "posterior") if hasattr(predicted, x)]
    assert_close(predicted[groups[0]]["mu"].values.mean(axis=(0, 1)), np.array([5, 25]), 0.05)


def test_a_bambi_predictor_may_be_named_like_an_offset():
    bambi, pandas = pytest.importorskip("bambi"), pytest.importorskip("pandas")
    x = np.linspace(0, 9, 42)
    rows = pandas.DataFrame({"x_offset": x, "y": 5 + 2 * x + np.sin(9 * x)})
    posterior = approximate(bambi.Model("y ~ x_offset", rows), **GAUSSIAN).posterior
    assert_close(posterior["x_offset"].values.mean(), 2, 0.1)


def test_a_bambi_result_is_laid_out_as_its_own_fit_and_keeps_edits():
    bambi, pandas = pytest.importorskip("bambi"), pytest.importorskip("pandas")
    x, group = np.linspace(0, 9, 42), np.tile(list("abc"), 14)
    rows = pandas.DataFrame({"x": x, "g": group, "y": 5 + 2 * x + np.sin(9 * x)})
    model = bambi.Model("y ~ x + (1|g)", rows)
    model.build()
    with model.backend.model as inner:
        pm.Deterministic("twice", 2 * inner["x"])
    posterior = approximate(model, **GAUSSIAN).posterior
    assert set(posterior.data_vars) == {"Intercept", "x", "sigma", "1|g", "1|g_sigma", "twice"}
    assert posterior["1|g"].dims == ("chain", "draw", "g__factor_dim")
    assert posterior.attrs["modeling_interface"] == "bambi"
    assert_close(posterior["Intercept"].values.mean(), 5, 0.2)
