"""`find_map`, against PyMC's own."""

import sys

import numpy as np
import pytensor
import pytest
from harness import ROOT, assert_close

from optrules import ConvergenceWarning, find_map

pm = pytest.importorskip("pymc")
sys.path.append(str(ROOT / "benchmarks"))
from real_models import build  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "error::optrules.ConvergenceWarning", "ignore::FutureWarning"
)
QUICK = {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}


@pytest.mark.parametrize("name", ["logearn_interaction", "mesquite", "kilpisjarvi"])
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


def test_a_funnel_has_no_mode():
    with pm.Model():
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        errors = np.array([15, 10, 16, 11, 9, 11, 10, 18])
        pm.Normal("y", theta, errors, observed=[28, 8, -3, 7, -1, 1, 18, 12])
        with pytest.warns(ConvergenceWarning, match="no mode"):
            assert find_map(**QUICK)["tau"] < 0.01
