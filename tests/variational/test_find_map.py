"""`find_map`, against PyMC's own."""

import sys

import numpy as np
import pytensor
import pytest
from harness import ROOT, assert_close
from scipy.stats import norm

from optrules import ConvergenceWarning, find_map

pm = pytest.importorskip("pymc")
sys.path.append(str(ROOT / "benchmarks"))
from real_models import build  # noqa: E402

pytestmark = [
    pytest.mark.oldest,
    pytest.mark.filterwarnings("error::optrules.ConvergenceWarning", "ignore::FutureWarning"),
]
QUICK = {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("logearn_interaction", marks=pytest.mark.slow_on_oldest),
        pytest.param("mesquite", marks=pytest.mark.slow_on_oldest),
        "kilpisjarvi",
    ],
)
def test_it_is_like_pymcs_and_never_worse(name):
    with build(name) as model, pytensor.config.change_flags(mode="FAST_COMPILE"):
        ours, theirs = find_map(**QUICK), pm.find_MAP(progressbar=False)
    forms = [
        {key: (type(x), x.shape, x.dtype) for key, x in each.items()} for each in (ours, theirs)
    ]
    assert forms[0] == forms[1]
    logp = model.compile_logp(jacobian=False, mode="FAST_COMPILE")
    mine, peer = (logp({x.name: each[x.name] for x in model.value_vars}) for each in (ours, theirs))
    assert mine >= peer


def test_a_closed_form():
    with pm.Model():
        rate = pm.Gamma("rate", 3, 2)
        pm.Deterministic("wait", 1 / rate)
        pm.Poisson("y", rate, observed=[4, 6])
        found = find_map(initvals={"rate": 50}, include_transformed=False, **QUICK)
    assert list(found) == ["rate", "wait"]
    assert_close(list(found.values()), [3, 1 / 3], 1e-7)


@pytest.mark.slow_on_oldest
def test_a_funnel_has_no_mode():
    with pm.Model():
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        errors = np.array([15, 10, 16, 11, 9, 11, 10, 18])
        pm.Normal("y", theta, errors, observed=[28, 8, -3, 7, -1, 1, 18, 12])
        with pytest.warns(ConvergenceWarning, match="no mode"):
            assert find_map(**QUICK)["tau"] < 0.01


@pytest.mark.slow_on_oldest
def test_it_leaves_a_saddle_in_a_large_model():
    y = 3 * np.outer(np.sin(np.arange(180)), np.cos(np.arange(20))) + 1
    with pm.Model():
        u, v, b = pm.Normal("u", shape=180), pm.Normal("v", shape=20), pm.Normal("b")
        pm.Normal("y", u[:, None] * v + b, observed=y)
        found = find_map(**QUICK)
    errors = np.outer(found["u"], found["v"]) + found["b"] - y
    logp = sum(norm.logpdf(x).sum() for x in (errors, *found.values()))
    assert abs(logp + 3585) < 1


@pytest.mark.slow_on_oldest
def test_a_mode_on_a_kink():
    y = np.array([3, 0.5, -0.2, -4])
    with pm.Model():
        pm.Normal("y", pm.Laplace("w", 0, 1, shape=4), observed=y)
        assert_close(find_map(**QUICK)["w"], np.array([2.0, 0, 0, -3]), 1e-6, 1e-6)


@pytest.mark.slow_on_oldest
def test_a_mode_on_the_edge_of_the_support():
    with pm.Model():
        pm.Binomial("y", 12, pm.Uniform("p"), observed=0)
        assert find_map(**QUICK)["p"] < 1e-6


def test_a_mode_on_the_edge_where_the_gradient_is_nan():
    counts = np.random.default_rng(0).poisson(4, 30) + 1
    with pm.Model():
        share, rate = pm.Beta("share", 1, 1), pm.Gamma("rate", 2, 0.1)
        pm.ZeroInflatedPoisson("y", share, rate, observed=counts)
        found = find_map(**QUICK)
    wanted = [1, (counts.sum() + 1) / 30.1]
    assert_close(np.array([found["share"], found["rate"]]), np.array(wanted), 1e-5)


def test_its_result_may_be_the_next_start():
    with pm.Model():
        pm.Deterministic("twice", 2 * pm.Gamma("x", 3, 1))
        assert_close(find_map(initvals=find_map(**QUICK), **QUICK)["twice"], 4, 1e-5)


def test_a_bambi_model_has_the_intercept_of_its_own_predictors():
    bambi, pandas = pytest.importorskip("bambi"), pytest.importorskip("pandas")
    x = np.linspace(10, 12, 40)
    y = 5 + 2 * x + np.sin(40 * x) / 100
    found = find_map(bambi.Model("y ~ x", pandas.DataFrame({"x": x, "y": y})), **QUICK)
    assert_close(np.array([found["x"], found["Intercept"]]), np.polyfit(x, y, 1), 1e-4)
