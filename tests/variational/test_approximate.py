"""`approximate`, against posteriordb's references and closed forms."""

import sys
import warnings

import numpy as np
import pytensor.tensor as pt
import pytest
from harness import ROOT, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import optrules
from optrules import ConvergenceWarning, approximate
from optrules.minimizing.convergence import Progress
from optrules.variational.ascent import Ascent

pm = pytest.importorskip("pymc")
sys.path.append(str(ROOT / "benchmarks"))
from real_models import POSTERIORS, build, compare, group_effects  # noqa: E402

pytestmark = [pytest.mark.oldest, pytest.mark.filterwarnings("error::optrules.ConvergenceWarning")]
# These models are too small to repay compiling.
QUICK = {"progressbar": False, "random_seed": 0, "compile_kwargs": {"mode": "FAST_COMPILE"}}


@pytest.mark.parametrize(
    "name",
    [
        "kilpisjarvi",
        *(
            pytest.param(x, marks=pytest.mark.slow_on_oldest)
            for x in ("eight_schools", "logearn_interaction", "mesquite", "diamonds")
        ),
    ],
)
def test_it_matches_the_reference_where_a_gaussian_can(name):
    posterior = approximate(build(name), **QUICK).posterior
    error, ratio = compare(posterior, POSTERIORS[name]["reference"])
    assert error < 0.25
    assert 0.8 < ratio < 1.25
    assert posterior.attrs["converged"] == posterior.attrs["reliable"] == 1
    assert posterior.attrs["gradient_evaluations"] <= 5000


@pytest.mark.parametrize(
    ("name", "worst"),
    [("gp_pois_regr", "rho|alpha"), pytest.param("slopes", "tau|rho", marks=pytest.mark.slow)],
)
@pytest.mark.slow_on_oldest
def test_it_warns_where_no_gaussian_can(name, worst):
    with pytest.warns(ConvergenceWarning, match=f"The worst: .*({worst}).*pm.sample"):
        assert not approximate(build(name), **QUICK).posterior.attrs["reliable"]


@pytest.mark.slow_on_oldest
def test_even_importance_ratios_do_not_make_a_fit_reliable():
    with pm.Model(), pytest.warns(ConvergenceWarning, match="x"):
        pm.StudentT("x", nu=3)
        assert not approximate(**QUICK).posterior.attrs["reliable"]


class Normal:
    def __init__(self, mean, root):
        self.mean, self.root, self.start, self.evaluations = mean, root, 0 * mean, 0

    def __call__(self, points):
        self.evaluations += len(points)
        z = (points - self.mean) @ self.root.T
        return -(z**2).sum(axis=1) / 2, -z @ self.root


@settings(max_examples=25)
@given(st.integers(1, 30), st.integers(0, 99), st.integers(0, 6))
@pytest.mark.slow_on_oldest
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
@pytest.mark.slow_on_oldest
def test_a_model_in_other_units(unit):
    data = POSTERIORS["mesquite"]["data"]
    x = np.column_stack([np.ones(46), data["diam1"], np.array(data["diam2"]) / unit])
    y = np.array(data["weight"]) * unit
    with pm.Model():
        pm.Normal("y", x @ pm.Flat("beta", shape=3), pm.HalfFlat("sigma"), observed=y)
        posterior = approximate(**QUICK).posterior
    inverse = np.linalg.pinv(x / abs(x).max(axis=0)) / abs(x).max(axis=0)[:, None]
    variance = np.sum((y - x @ inverse @ y) ** 2) / (46 - 3 - 3)  # Of Student's t.
    exact = {"mean": inverse @ y, "sd": np.sqrt(variance * (inverse**2).sum(axis=1))}
    error, ratio = compare(posterior, {"beta": exact})
    assert error < 0.25
    assert 0.8 < ratio < 1.25


def test_the_result_is_like_that_of_pm_sample():
    import arviz

    with pm.Model(coords={"place": ["north", "south"], "row": range(40)}) as model:
        x = pm.Data("x", np.arange(40) % 2, dims="row")
        level, sigma = pm.Normal("level", 0, 10, dims="place"), pm.HalfNormal("sigma")
        pm.Deterministic("gap", level[1] - level[0])
        pm.Normal("y", level[x], sigma, observed=np.sin(np.arange(40)), dims="row")
    found = approximate(model, draws=50, **QUICK)
    assert type(found) is type(pm.sample_prior_predictive(1, model=model))
    posterior = found.posterior
    assert set(posterior.data_vars) == {"level", "sigma", "gap"}
    assert dict(posterior["level"].sizes) == {"chain": 1, "draw": 50, "place": 2}
    assert_close(posterior["gap"].values, posterior["level"].diff("place").values[..., 0])
    assert (posterior["sigma"].values > 0).all()
    assert_close(found.observed_data["y"].values, np.sin(np.arange(40)))
    assert "level[south]" in arviz.summary(found, kind="stats").index
    again = approximate(model, draws=50, **QUICK).posterior
    assert (again["gap"].values == posterior["gap"].values).all()


@pytest.mark.slow_on_oldest
def test_the_elbo_of_a_conjugate_model_is_its_evidence():
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), 1, observed=2.0)
        attrs = approximate(**QUICK).posterior.attrs
    assert_close(attrs["elbo"], -np.log(4 * np.pi) / 2 - 1, 0, 0.01)
    assert attrs["pareto_k"] < 0.7


@pytest.mark.parametrize("groups", [1000, 10_000])
@pytest.mark.slow
def test_correlated_coefficients_among_many_group_effects(groups):
    model, sd = group_effects(groups)
    posterior = approximate(model, progressbar=False, random_seed=0).posterior
    assert_close(posterior["beta"].values.std(axis=(0, 1)), sd, 0.2)


@pytest.mark.slow_on_oldest
def test_a_nan_density_shortens_the_step():
    with pm.Model():
        x = pm.Flat("x", initval=30.0)
        pm.Potential("gamma", 99 * pt.log(x) - 100 * x)
        draws = approximate(**QUICK).posterior["x"].values
    assert_close([draws.mean(), draws.std()], [1, 0.1], 0.1)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: pm.Poisson("n", pm.HalfNormal("rate")), "discrete: n"),
        (lambda: pm.Normal("y", pm.Normal("a") + 0 * pm.Flat("b"), observed=1.0), "improper.* b "),
        (lambda: pm.Normal("y", pm.Normal("a") * np.array([1, np.nan]), observed=[1, 2]), "NaN"),
        (lambda: pm.Exponential("y", pm.Normal("a", -1), observed=1.0), "at the start, for y"),
        (lambda: None, "at least one free variable"),
        (
            lambda: pm.Normal(
                "y", pm.Normal("a"), observed=pm.Minibatch(np.ones(9), batch_size=2), total_size=9
            ),
            "optrules.fit",
        ),
    ],
)
@pytest.mark.slow_on_oldest
def test_a_model_that_it_cannot_fit_is_refused(define, message):
    with pm.Model():
        define()
        with pytest.raises(ValueError, match=message):
            approximate(**QUICK)


@pytest.mark.parametrize("kind", ["sum", "separated"])
@pytest.mark.slow_on_oldest
def test_a_less_plain_improper_posterior_is_not_passed(kind):
    with pm.Model(), pytest.raises((ValueError, ConvergenceWarning), match="improper"):
        if kind == "sum":
            pm.Normal("y", pm.Flat("a") + pm.Flat("b"), observed=[1.0, 2.0])
        else:
            pm.Bernoulli("y", logit_p=pm.Flat("a") * np.array([-1, 1]), observed=[0, 1])
        approximate(**QUICK)


@pytest.mark.slow_on_oldest
def test_ctrl_c_returns_the_fit_so_far(monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(Ascent, "_average", interrupt)
    with pm.Model(), pytest.warns(ConvergenceWarning, match="interrupted"):
        pm.Normal("mu", 50, 2)
        posterior = approximate(**QUICK).posterior
    assert not posterior.attrs["converged"]
    assert abs(posterior["mu"].values.mean() - 50) < 1


def fitted(name, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        approx = optrules.fit(*args, model=build(name), random_seed=1, progressbar=False, **options)
    return approx, [str(x.message) for x in caught if x.category is ConvergenceWarning]


def error_of_means(approx, name):
    ordering, mean = approx.groups[0].ordering, approx.groups[0].shared_params["mu"].get_value()
    known = POSTERIORS[name]["reference"]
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
    found = approximate(model, **QUICK)
    assert found.posterior.attrs["reliable"]
    predicted = model.predict(found, data=pandas.DataFrame({"x": [0.0, 10]}), inplace=False)
    groups = [x for x in ("predictions", "posterior") if hasattr(predicted, x)]
    assert_close(predicted[groups[0]]["mu"].values.mean(axis=(0, 1)), np.array([5, 25]), 0.05)


def test_a_bambi_result_is_laid_out_as_its_own_fit_and_keeps_edits():
    bambi, pandas = pytest.importorskip("bambi"), pytest.importorskip("pandas")
    x, group = np.linspace(0, 9, 42), np.tile(list("abc"), 14)
    rows = pandas.DataFrame({"x": x, "g": group, "y": 5 + 2 * x + np.sin(9 * x)})
    model = bambi.Model("y ~ x + (1|g)", rows)
    model.build()
    with model.backend.model as inner:
        pm.Deterministic("twice", 2 * inner["x"])
    with warnings.catch_warnings(action="ignore", category=optrules.ConvergenceWarning):
        posterior = approximate(model, **QUICK).posterior
    assert set(posterior.data_vars) == {"Intercept", "x", "sigma", "1|g", "1|g_sigma", "twice"}
    assert posterior["1|g"].dims == ("chain", "draw", "g__factor_dim")
    assert posterior.attrs["modeling_interface"] == "bambi"
    assert_close(posterior["Intercept"].values.mean(), 5, 0.2)
