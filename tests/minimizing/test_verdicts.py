"""`minimize` says "converged" only at a minimum, and gets there from points that look like one."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import assert_close, normal

import optrules
from optrules import ConvergenceWarning, adam, lbfgs, levenberg_marquardt, non_negative, sgd
from optrules.schedules import cosine
from optrules.toolkit import Objective, rule

pytestmark = [
    pytest.mark.oldest,
    pytest.mark.filterwarnings("error::optrules.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
SOLVERS = {"lbfgs": lambda r: lbfgs, "lm": lambda r: levenberg_marquardt(residuals=r)}


@pytest.fixture(params=SOLVERS)
def solver(request):
    return SOLVERS[request.param]


def vector(start):
    return pytensor.shared(np.array(start, float), "w")


def minimize(*args, **options):
    return optrules.minimize(*args, mode=pytensor.Mode("py", None), **options)


@pytest.mark.parametrize("size", [2, 40])
def test_a_point_of_inflection_is_left(solver, size):
    w = vector(np.zeros(size))
    r = pt.concatenate([w[:1] ** 3 + 1, w[1:] - 1])
    assert minimize((r**2).sum(), w, solver(r)).loss < 1e-12


def test_two_exponentials_from_a_start_of_ones(solver):
    t, w = np.linspace(0, 4, 20), vector(np.ones(4))
    y = 3 * np.exp(-0.3 * t) + 2 * np.exp(-3 * t)
    r = w[0] * pt.exp(-w[1] * t) + w[2] * pt.exp(-w[3] * t) - y
    result = minimize((r**2).sum(), w, solver(r))
    assert result.loss < 1e-14
    assert result.evaluations < 300


def test_it_leaves_a_maximum(solver):
    w = vector(0)
    r = pt.stack([w, w**2 - 4])
    assert_close(minimize((r**2).sum(), w, solver(r)).loss, 3.75, 1e-12)


@pytest.mark.parametrize("size", [3, 300, 5000])
def test_it_leaves_a_saddle_along_one_entry_of_many(size):
    w, stiffness = vector([2] * size + [0]), np.linspace(1, 30, size)
    result = minimize(stiffness @ (w[:-1] - 1) ** 2 + (w[-1] ** 2 - 1) ** 2, w)
    assert_close(abs(w.get_value()), np.ones(size + 1), 1e-6)
    assert result.evaluations < 600


@pytest.mark.parametrize("weight", [1e-16, 1e-40])
def test_one_badly_scaled_entry_of_many(weight):
    w = vector(np.full(300, 2))
    minimize(np.append(np.linspace(1, 3, 299), weight) @ (w - 1) ** 2, w)
    assert_close(w.get_value(), np.ones(300), 1e-6)


def test_a_large_check_costs_less_than_the_fit():
    (x, y), w = normal(0, [(600, 300), 600]), vector(np.zeros(300))
    result = minimize((((x * np.logspace(0, 1.5, 300)) @ w - y) ** 2).sum(), w)
    assert result.evaluations < 2.5 * result.steps


def test_a_small_optimum_from_a_distant_start():
    w = vector(1e9)
    minimize((w - 1e-3) ** 4 + (w - 1e-3) ** 2, w)
    assert_close(w.get_value(), np.array(1e-3), 1e-6)


def test_a_minimum_on_many_kinks():
    (x, y), w = normal(0, [(40, 10), 40]), vector(np.zeros(10))
    minimize(((x @ w - y) ** 2).sum() + 10 * abs(w).sum(), w, max_steps=300)
    found = w.get_value().round(7)
    slopes = 2 * (x @ found - y) @ x
    assert 0 < np.count_nonzero(found) < 10
    assert (abs(slopes) < 10.001).all()
    assert_close(slopes[found != 0], -10 * np.sign(found[found != 0]), 1e-4)


def test_a_kink_between_entries_is_named():
    w = vector([0, 1])
    with pytest.warns(ConvergenceWarning, match="on a kink in w"):
        assert minimize(5 * abs(w[0] - w[1]) + ((w - 3) ** 2).sum(), w).reason == "stalled"


def test_a_rate_that_dies_away():
    w = vector(0)
    with pytest.warns(ConvergenceWarning, match="rate may have died away"):
        assert not minimize((w - 10) ** 2, w, adam(learning_rate=cosine(0.01, 100))).converged


def test_a_rule_with_no_search_leaves_a_constrained_maximum():
    w = vector([1, 0])
    assert_close(minimize(w[0], w, optrules.unit_norm(sgd(learning_rate=0.05))).loss, -1, 1e-9)


def test_a_large_offset(solver):
    t, centre = 1.7e9 + np.linspace(-20, 20, 41), vector(1.7e9 - 2)
    r = pt.exp(-(((t - centre) / 5) ** 2) / 2) - np.exp(-(((t - 1.7e9 - 2) / 5) ** 2) / 2)
    minimize((r**2).sum(), centre, solver(r))
    assert abs(centre.get_value() - 1.7e9 - 2) < 1e-5


def test_a_rate_that_dies_away_under_a_penalty():
    w = vector(0)
    minimize((w - 10) ** 2, w, optrules.penalty(adam(learning_rate=cosine(0.01, 100)), l2=1e-4))
    assert_close(w.get_value(), np.array(20 / 2.0001), 1e-6)


def test_a_rule_that_rests_short_of_a_constrained_minimum():
    w = vector([1, 0])
    minimize(-w @ np.array([3.0, 1]), w, optrules.unit_norm(adam))
    assert_close(w.get_value(), np.array([3, 1]) / 10**0.5, 1e-6)


def test_a_derivative_of_zero_times_infinity(solver):
    t, w = np.linspace(0, 10, 11), vector([1, 1, 0.5])
    r = w[0] / (1 + (t / w[1]) ** w[2]) - 2 / (1 + (t / 3) ** 0.7)
    minimize((r**2).sum(), w, solver(r))
    assert_close(w.get_value(), np.array([2, 3, 0.7]), 1e-6)


def test_an_infinite_slope_on_a_bound(solver):
    t, d = np.arange(1.0, 9), vector(5)
    r = pt.sqrt(d * t) - np.sqrt(0.02 * t)
    minimize((r**2).sum(), d, non_negative(solver(r)))
    assert_close(d.get_value(), np.array(0.02), 1e-6)


def test_the_check_costs_a_few_steps_and_is_counted(monkeypatch):
    calls, function = [], pytensor.function

    def counting(*args, **options):
        compiled = function(*args, **options)
        return lambda *values: calls.append(1) or compiled(*values)

    (x, best), w = normal(0, [(2000, 150), 150]), vector(np.zeros(150))
    r = pt.tanh(x @ w / 10) - np.tanh(x @ best / 10)
    monkeypatch.setattr(pytensor, "function", counting)
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        result = minimize((r**2).sum(), w, levenberg_marquardt(residuals=r), max_steps=2)
    # The start and each step have a Jacobian, of one call a column.
    assert len(calls) <= 3 * 151 + result.evaluations
    assert result.evaluations < 10


def test_a_users_eager_solver():
    @rule(joint=True, searches=True, eager=True)
    def halving(params, grads, state, t, *, learning_rate=1.0, objective: Objective):
        xp = objective.xp
        step = learning_rate * 0.5**t * xp.sign(objective.vector(grads))
        return objective.steps_to(objective.vector(params) - step, params, np.True_)

    w = vector([0, 0])
    minimize(((w - [0.3, -0.7]) ** 2).sum(), w, halving)
    assert_close(w.get_value(), np.array([0.3, -0.7]), 1e-6)


def test_weights_outside_the_residuals_are_refused_in_updates_too():
    w = vector([1, 2])
    r = w - 3
    updates = levenberg_marquardt((np.array([1, 5]) * r**2).sum(), w, residuals=r)
    with pytest.raises(ValueError, match="has weights"):
        pytensor.function([], [], updates=updates, mode="FAST_COMPILE")()


def test_a_users_solver_takes_the_same_steps_on_arrays_and_in_a_function():
    @optrules.toolkit.solver(lambda size, **_: {"v": np.zeros(size), "n": np.array(0)})
    def signs(x, g, state, t, *, learning_rate=0.1, objective: Objective):
        v = state["v"] / 2 + objective.xp.sign(g) / t
        return x - learning_rate * v, {"v": v, "n": state["n"] + 1}

    a, b = vector([[4, -2]]), vector(3)
    loss = (a**2).sum() + b**2
    step = pytensor.function([], [], updates=signs(loss, [a, b]), mode="FAST_COMPILE")
    for _ in range(4):
        step()
    wanted = [a.get_value(), b.get_value()]
    assert optrules.state_dict(step)["signs.n"] == 4
    a.set_value([[4, -2]]), b.set_value(3)
    with pytest.warns(ConvergenceWarning):
        minimize(loss, [a, b], signs, max_steps=4)
    assert_close([a.get_value(), b.get_value()], wanted)
