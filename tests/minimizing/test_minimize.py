"""`minimize`, and the solvers both inside it and as ordinary updates."""

import sys
import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import JAX, PYTHON, ROOT, assert_close, normal, slow_unless
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

import optrules
from optrules import ConvergenceWarning, box, lbfgs, levenberg_marquardt, non_negative, sgd

sys.path.append(str(ROOT / "benchmarks"))
import nist

pytestmark = [
    pytest.mark.oldest,
    pytest.mark.filterwarnings("error::optrules.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
shared = pytensor.shared
SOLVERS = {"lbfgs": lambda r: lbfgs, "lm": lambda r: levenberg_marquardt(residuals=r)}


def minimize(*args, **options):
    return optrules.minimize(*args, mode=pytensor.Mode("py", None), **options)


def by_updates(loss, params, rule, steps=40, mode=PYTHON):
    step = pytensor.function([], [], updates=rule(loss, params), mode=mode)
    for _ in range(steps):
        step()


@pytest.fixture(params=[minimize, by_updates])
def solve(request):
    return request.param


@pytest.fixture(params=SOLVERS)
def solver(request):
    return SOLVERS[request.param]


def test_non_negative_least_squares(solve, solver):
    w = shared(np.ones(3))
    r = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [1, 2, 0]]) @ w - np.array([1, 0, 2, 0])
    solve((r**2).sum(), [w], non_negative(solver(r)))
    assert_close(w.get_value(), np.array([0.8, 0, 0.6]), 1e-7)


@pytest.mark.slow_on_oldest
def test_a_steep_start(solve, solver):
    x, w = np.linspace(0, 30, 16), shared(np.ones(2))
    r = pt.exp(w[0] + w[1] * x) - np.exp(0.5 + 0.1 * x)
    solve((r**2).sum(), [w], solver(r), **{"steps": 150} if solve is by_updates else {})
    assert_close(w.get_value(), np.array([0.5, 0.1]), 1e-7)


def test_badly_scaled_parameters(solve, solver):
    units, (a, best) = 10.0 ** np.arange(-9, 10, 3), normal(0, [(30, 7), 7])
    w = shared(units)
    r = a @ (w / units - best)
    solve((r**2).sum(), [w], solver(r), **{"steps": 100} if solve is by_updates else {})
    assert_close(w.get_value() / units, best, 1e-6)


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from(list(SOLVERS)), st.sampled_from([0, 0.2, 3]))
def test_bounds_are_met_as_scipy_meets_them(seed, name, spread):
    a, y, start = normal(seed, [(20, 12), 20, 12])
    a += 2 * a[:, :1]
    u, v = shared(spread * start[:8], "u"), shared(spread * start[8:], "v")
    r = a @ pt.concatenate([u, v]) - y
    rule = box(non_negative(SOLVERS[name](r), only="v"), -0.2, 0.3)
    result = minimize((r**2).mean(), [u, v], rule)
    wanted = lsq_linear(a, y, ([-0.2] * 8 + [0] * 4, 0.3), method="bvls", tol=1e-14).x
    assert_close(np.append(u.get_value(), v.get_value()), wanted, 1e-6, 1e-9)
    assert result.gradient_norm < 1e-5


@pytest.mark.parametrize("mode", [PYTHON, JAX])
def test_updates_take_the_very_steps_that_minimize_takes(solver, mode):
    def end(run):
        x, w = np.linspace(0, 2, 9), shared(np.array([3.0, 2]), shape=(2,))
        r = w[0] * pt.exp(-w[1] * x) - 1 / (1 + x)
        run((r**2).sum(), [w], box(solver(r), 0.9, 4))
        return w.get_value()

    with pytest.warns(ConvergenceWarning, match="max_steps"):
        wanted = end(lambda *args: minimize(*args, max_steps=2))
    assert_close(end(lambda *args: by_updates(*args, 2, mode)), wanted, 1e-9)


@pytest.mark.parametrize(
    "name",
    [
        slow_unless(x not in ("Bennett5", "ENSO", "MGH17", "Lanczos2", "Lanczos3"), x)
        for x in nist.PROBLEMS
    ],
)
@pytest.mark.slow_on_oldest
def test_six_digits_on_nists_regressions_in_any_units(name):
    count = len(nist.PROBLEMS[name]["certified"])
    units = shared(np.ones(count))
    b = shared(np.ones(count))
    r = nist.residuals(name, b * units, pt)
    for start in nist.PROBLEMS[name]["starts"]:
        for scale in (np.ones(count), 10 ** np.random.default_rng(0).uniform(-8, 8, count)):
            units.set_value(scale), b.set_value(start / scale)
            assert minimize((r**2).sum(), b, levenberg_marquardt(residuals=r)).converged
            assert nist.digits(name, b.get_value() * scale) >= 6


@pytest.mark.parametrize("name", ["Hahn1", "MGH17", "Nelson", "Roszman1", "Eckerle4", "BoxBOD"])
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.slow_on_oldest
def test_lbfgs_is_right_or_says_that_it_is_not(name, start):
    b, r = nist.graph(name, start)
    with warnings.catch_warnings(action="ignore"):
        result = minimize((r**2).sum(), b, max_steps=1000)
    is_best = result.loss < 1.000001 * nist.PROBLEMS[name]["rss"]
    assert result.converged == is_best
    assert is_best or (name, start) in [("MGH17", 0), ("Eckerle4", 0)]


@pytest.mark.parametrize(("unit", "size"), [(1, 1), (1e-9, 1e15), (1e9, 1e-15)])
@pytest.mark.parametrize(
    ("formula", "start", "reason"),
    [
        (lambda w: ((w - [1, 0]) ** 2).sum() + w[0] * w[1] - w[1], [3, 3], "converged"),
        (lambda w: (w**2).sum(), [3, -1], "converged"),
        (lambda w: (w**2).sum(), [0, 0], "converged"),
        (lambda w: 1e6 + pt.cosh(w - 2).sum(), [0, 1], "converged"),
        (lambda w: (w[0] * w[1] - 2) ** 2, [1, 3], "converged"),
        (lambda w: (w[0] * w[1] - 2) ** 2, [0, 0], "converged"),
        (lambda w: (w[0] - 1) ** 2 + (w[1] ** 2 - 1) ** 2, [3, 0], "converged"),
        (lambda w: 1 - pt.exp(-(w**2).sum()), [40, 40], "flat"),
        (lambda w: 1 - pt.exp(-(w**2).sum()), [9, 9], "flat|converged"),
        (lambda w: 1 + pt.exp(-w).sum(), [0, 1], "flat|stalled"),
        (lambda w: w.sum(), [1, 2], "unbounded"),
        (lambda w: (w[0] - 1) ** 2 - w[1] ** 2, [0, 2], "unbounded"),
        (lambda w: -pt.log(w).sum(), [1, 2], "unbounded"),
        (lambda w: pt.log(w).sum(), [-1, 2], "nan"),
        (lambda w: pt.where(w > 1, w**2, 100 + w**2).sum(), [2, 3], "stalled"),
    ],
)
@pytest.mark.slow_on_oldest
@pytest.mark.fast
def test_the_reason_is_honest_in_any_units(formula, start, reason, unit, size):
    w = shared(unit * np.array(start, float), "w")
    with warnings.catch_warnings(record=True, action="always", category=ConvergenceWarning) as seen:
        result = minimize(loss := size * formula(w / unit), w)
    assert result.reason in reason.split("|")
    assert result.converged == (result.reason == "converged")
    assert result.converged != any(x.category is ConvergenceWarning for x in seen)
    np.testing.assert_equal(result.loss, loss.eval(mode=pytensor.Mode("py", None)))
    if result.converged and start in ([9, 9], [0, 0], [3, 0]):
        assert result.loss < 1e-9 * size


def test_a_narrow_valley_that_leads_away_is_no_minimum():
    b, r = nist.graph("MGH17", 0)
    # Three huge terms that nearly cancel. The loss is 850 times its minimum.
    sizes = [870241.6344077648, 373101.6631229474, -1243342.3096851516]
    b.set_value([*sizes, 4.926288473389416e-06, 1.475931324773087e-06])
    with pytest.warns(ConvergenceWarning):
        assert not minimize((r**2).sum(), b, max_steps=20).converged


def test_a_minimum_at_which_the_jacobian_vanishes():
    w = shared(np.ones(2))
    r = pt.stack([w[0] ** 2 + 1, w[1] - 2])
    assert minimize((r**2).sum(), iter([w]), levenberg_marquardt(residuals=r)).converged
    assert_close(w.get_value(), np.array([0, 2]), 0, 1e-8)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [5, 400])
def test_a_regression_with_inputs(dtype, size):
    data, targets = normal(0, [(3 * size, size), 3 * size])
    x, y, w = (
        pt.matrix("x", dtype=dtype),
        pt.vector("y", dtype=dtype),
        shared(np.zeros(size, dtype)),
    )
    result = minimize(((x @ w - y) ** 2).mean(), w, inputs={x: data, y: list(targets)})
    wanted = np.linalg.lstsq(data, targets)[0]
    assert_close(w.get_value(), wanted, 0, 1e-5 if dtype == "float32" else 1e-8)
    assert result.evaluations > result.steps > 0
    with pytest.raises(ValueError, match="needs a value for y"):
        minimize(((x @ w - y) ** 2).mean(), w, inputs={x: data})


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("adam(lr=0.1)", [2, -1]),
        ("line_search(sgd)", [2, -1]),
        ("nan_guard(non_negative(lbfgs))", [2, 0]),
        ("non_negative(sgd(lr=0.1))", [2, 0]),
        ("penalty(sgd(lr=0.1), l2=2)", [1, -0.5]),
        ("unit_norm(sgd(lr=0.1))", np.array([2, -1]) / 5**0.5),
    ],
)
def test_any_rule_is_stepped_until_it_converges(text, wanted):
    w = shared(np.ones(2))
    assert minimize(((w - [2, -1]) ** 2).sum(), w, optrules.from_config(text)).converged
    assert_close(w.get_value(), np.array(wanted), 2e-6)


@pytest.mark.parametrize(
    ("rate", "reason"), [(2.0, "nan"), (1e-9, "max_steps"), (lambda k: 0.1 * 0.5**k, "stalled")]
)
def test_a_rule_that_fails_leaves_its_best_point(rate, reason):
    w = shared(1.0)
    with pytest.warns(ConvergenceWarning):
        result = minimize((w - 3) ** 2, w, sgd(learning_rate=rate), max_steps=900)
    assert result.reason == reason
    assert result.loss == (w.get_value() - 3) ** 2 <= 4


def test_a_callback_sees_each_step_and_can_stop():
    w, frozen, seen = shared(np.array([-1.2, 1])), shared(1.0, "frozen"), []
    loss = 100 * (w[1] - w[0] ** 2) ** 2 + (frozen - w[0]) ** 2

    def callback(now):
        assert_close(now.loss, loss.eval(mode=PYTHON))
        seen.append(now.steps)
        return now.steps == 3

    result = minimize(loss, [w, frozen], optrules.freeze(lbfgs, only="frozen"), callback=callback)
    assert (seen, result.reason, result.converged, frozen.get_value()) == (
        [1, 2, 3],
        "callback",
        False,
        1,
    )

    def interrupt(now):
        raise KeyboardInterrupt

    with pytest.warns(ConvergenceWarning, match="interrupted"):
        assert minimize(loss, w, callback=interrupt).loss < result.loss


def test_the_built_in_solvers_compile_one_function(solver, monkeypatch):
    compiled, function = [], pytensor.function
    monkeypatch.setattr(
        pytensor, "function", lambda *x, **y: compiled.append(y) or function(*x, **y)
    )
    w = shared(np.ones(2))
    minimize(((w - 2) ** 2).sum(), w, box(solver(w - 2), 0, 5))
    assert [len(x["updates"]) for x in compiled] == [0]


def test_what_cannot_work_is_refused():
    w = shared(np.ones(3), "w")
    loss, rule = ((w - 2) ** 2).sum(), levenberg_marquardt(residuals=w - 2)
    r = w - 2
    rule((r**2).sum() / w.size, w, residuals=r)
    for call, message in [
        (lambda: minimize(loss, w, optrules.simplex(lbfgs)), "cannot search within simplex"),
        (lambda: optrules.unit_norm(lbfgs)(loss, w), "cannot search within unit_norm"),
        (lambda: minimize(loss, w, box(non_negative(lbfgs), -2, -1)), "leave no value"),
        (lambda: minimize(loss, w, levenberg_marquardt), "needs residuals="),
        (lambda: minimize(loss + (w**2).sum(), w, rule), "not a multiple"),
        (lambda: rule((r**2).sum() + (w**2).sum(), w, residuals=r), "has weights or another term"),
        (lambda: minimize(loss, w, rule(max_entries=8)), "limit of 8 entries"),
        (lambda: rule(loss, w, max_entries=8), "limit of 8 entries"),
        (lambda: by_updates(loss, w, rule(residuals=pt.tile(w, 2), max_entries=9)), "limit of 9"),
        (lambda: minimize(loss, w, rule(residuals=pt.ones(2))), "do not depend"),
        (lambda: minimize(loss, w, "lbfgs"), "must be a rule"),
        (lambda: minimize(loss, w, tolerance=0), "tolerance must be"),
        (lambda: minimize(loss, w, max_steps=1.5), "max_steps must be"),
        (lambda: minimize(loss, w, inputs={"x": 1}), "inputs must map"),
    ]:
        with pytest.raises((TypeError, ValueError, MemoryError), match=message):
            call()
        assert (w.get_value() == 1).all()
