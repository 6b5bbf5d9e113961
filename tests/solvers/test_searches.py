"""Methods that evaluate the loss more than once."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import JAX, NUMBA, PYTHON, assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.gradient import disconnected_grad
from pytensor.scan.op import Scan
from scipy.optimize import minimize, rosen, rosen_der

import optrules
from optrules import adam, clip, lbfgs, line_search, nan_guard, natural_gradient, sam, sgd, svrg

shared = pytensor.shared


def stepper(rule, loss, params, inputs=(), mode=PYTHON, **options):
    return pytensor.function(inputs, loss, updates=rule(loss, params, **options), mode=mode)


def assert_as_quick_as_scipy(loss, params, function, gradient, mode):
    start = np.concatenate([np.ravel(p.get_value()) for p in params])
    peer = minimize(function, start, jac=gradient, method="L-BFGS-B")
    step = stepper(lbfgs, loss, params, mode=mode)
    losses = np.array([step() for _ in range(int(1.5 * peer.nit) + 1)])
    assert losses[-1] <= peer.fun
    assert (np.diff(losses) <= 1e-13 * losses[1:]).all()
    return step, losses[-1]


def test_lbfgs_on_rosenbrock_and_then_at_its_optimum():
    x = shared(np.tile([-1.2, 1], 50))
    loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
    step, reached = assert_as_quick_as_scipy(loss, [x], rosen, rosen_der, NUMBA)
    assert all(step() <= reached for _ in range(300))
    assert_close(x.get_value(), 1, 1e-9)


def test_lbfgs_on_logistic_regression():
    x, y = pytest.importorskip("sklearn.datasets").load_breast_cancer(return_X_y=True)
    x, signs = (x - x.mean(0)) / x.std(0), 2.0 * y - 1
    w, b = shared(np.zeros(30)), shared(0.0)
    loss = pt.softplus(-signs * (x @ w + b)).sum() + (w**2).sum() / 2
    rows = signs[:, None] * np.column_stack([x, np.ones(len(x))])

    def function(v):
        return np.logaddexp(0, -rows @ v).sum() + v[:-1] @ v[:-1] / 2

    def gradient(v):
        return -rows.T @ (1 / (1 + np.exp(rows @ v))) + np.append(v[:-1], 0)

    assert_as_quick_as_scipy(loss, [w, b], function, gradient, PYTHON)


def test_lbfgs_is_stable_on_minibatches_that_leave_entries_out():
    rng, x, y = np.random.default_rng(0), pt.matrix(), pt.vector()
    truth, w = rng.standard_normal(200), shared(np.zeros(200))
    step = stepper(lbfgs, ((x @ w - y) ** 2).mean(), [w], [x, y])
    for _ in range(150):
        batch = rng.standard_normal((32, 200)) * (rng.random(200) < 0.2)
        step(batch, batch @ truth)
        assert abs(w.get_value()).max() < 10
    assert np.linalg.norm(w.get_value() - truth) < 0.5 * np.linalg.norm(truth)


def test_lbfgs_steps_along_the_two_loop_direction():
    root, start = normal(0, [(6, 6), (6,)])
    hessian, x = root @ root.T + np.eye(6), shared(start)
    step, points = stepper(lbfgs(memory=3), x @ hessian @ x / 2, x), [start]
    for _ in range(7):
        step()
        points.append(x.get_value())
    *pairs, last = np.diff(points, axis=0)
    q, alphas = hessian @ points[-2], []
    for s in pairs[:-4:-1]:
        alphas.append(s @ q / (s @ hessian @ s))
        q = q - alphas[-1] * hessian @ s
    q *= pairs[-1] @ hessian @ pairs[-1] / np.sum((hessian @ pairs[-1]) ** 2)
    for s in pairs[-3:]:
        q = q + s * (alphas.pop() - s @ hessian @ q / (s @ hessian @ s))
    assert_close(last / np.linalg.norm(last), -q / np.linalg.norm(q), 1e-8)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [lbfgs, line_search(sgd(learning_rate=1e3))], ids=repr)
def test_a_nan_trial_shortens_the_step(rule):
    x = shared(0.5)
    step = stepper(rule, 100 * x - pt.log(x), x)
    assert np.isfinite([step() for _ in range(40)]).all()
    assert_close(x.get_value(), 0.01, 1e-6)


def test_line_search_meets_the_strong_wolfe_conditions():
    x, rate = shared(np.zeros(2)), shared(1.0)
    loss = 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    step = stepper(line_search(sgd(learning_rate=rate), c1=0.01, c2=0.1), loss, x)

    @settings(max_examples=40)
    @given(st.integers(0, 1000), st.integers(-7, 4))
    def check(seed, power):
        (start,) = normal(seed, [2])
        x.set_value(start), rate.set_value(10.0**power), step()
        end = x.get_value()
        slope = rosen_der(start) @ (end - start)
        assert rosen(end) <= rosen(start) + 0.01 * slope < rosen(start)
        assert abs(rosen_der(end) @ (end - start)) <= 0.1 * -slope

    check()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_first_trial_that_rounding_hides_is_doubled(dtype):
    w = shared(np.ones(2, "float32"))
    step = stepper(line_search(sgd), dtype(1e-6) * ((w - 5) ** 2).sum(), w)
    assert [step() for _ in range(20)][-1] < 1e-6
    w.set_value(np.ones(2, "float32"))
    step = stepper(lbfgs, ((w - np.float32(1e8)) ** 2).sum(), w)
    assert [step() for _ in range(5)][-1] < 1e3


def test_a_loss_with_a_symbolic_slice():
    w, n = shared(np.array([1.0, 2, 3])), pt.lscalar()
    step = stepper(lbfgs, (w[:n] ** 2).sum(), w, [n])
    step(2), step(2)
    assert_close(w.get_value(), np.array([0, 0, 3]), 0, 1e-12)


def test_svrgs_snapshot_takes_the_gradients_that_the_rule_took():
    w, b = shared(2.0, "w"), shared(1.0, "b")
    updates = optrules.freeze(svrg, only="b")([3 * w, b], [w, b])
    pytensor.function([], [], updates=svrg.snapshot([3 * w, b], updates), mode=PYTHON)()
    assert optrules.state_dict(updates)["svrg.mean[w]"] == 6


def test_line_search_doubles_and_never_goes_uphill():
    x = shared(1.0)
    stepper(line_search(sgd(learning_rate=0.01)), x**2 / 2, x)()
    assert_close(x.get_value(), 1 - 16 * 0.01)
    stepper(line_search(lambda g, p: {p[0]: p[0] + g[0]}), x**2 / 2, x)()
    assert_close(x.get_value(), 0.84)


def test_svrg_converges_where_sgd_stalls():
    data, targets = normal(0, [(103, 5), (103,)])
    best, batches = np.linalg.lstsq(data, targets)[0], np.array_split(np.arange(103), 10)
    x, y, w, b = pt.dmatrix(), pt.dvector(), shared(np.zeros(4), "w"), shared(0.0, "b")
    loss = ((x[:, :4] @ w + x[:, 4] * b - y) ** 2).mean()
    for rule, low, high in [(svrg, 0, 1e-10), (sgd, 1e-2, 1)]:
        updates, rng = rule(loss, [w, b], 0.05), np.random.default_rng(0)
        step = pytensor.function([x, y], [], updates=updates, mode=PYTHON)
        if rule is svrg:
            updates = svrg.snapshot(loss, updates, weight=y.size)
            snapshot = pytensor.function([x, y], [], updates=updates, mode=PYTHON)
        for _ in range(30):
            for rows in batches if rule is svrg else []:
                snapshot(data[rows], targets[rows])
            for rows in rng.integers(0, 103, (30, 8)):
                step(data[rows], targets[rows])
        assert low <= abs(np.append(w.get_value(), b.get_value()) - best).max() < high


@pytest.mark.parametrize("fused", [True, False])
def test_svrg_wraps_a_rule_and_its_snapshot_is_saved(fused):
    x, w = pt.dscalar(), shared(np.float32(1), "w")
    loss = x * w**2 / 2
    updates = nan_guard(svrg(sgd(learning_rate=0.1)))(loss, w, fused=fused)
    step = pytensor.function([x], [], updates=updates, mode=PYTHON)
    snapshot = pytensor.function([x], [], updates=svrg.snapshot(loss, step), mode=PYTHON)
    step(5)
    assert_close(w.get_value(), 0.5)  # Plain SGD so far.
    snapshot(1), snapshot(np.nan), snapshot(3), step(100)
    assert_close(w.get_value(), 0.4, 1e-5)
    saved = optrules.state_dict(updates)
    assert (saved["svrg.anchor[w]"], saved["svrg.mean[w]"]) == (0.5, 1)
    optrules.reset(updates), optrules.load_state_dict(updates, saved), step(10)
    assert_close(w.get_value(), 0.4 - 0.1 * (4 - 5 + 1), 1e-5)
    snapshot(7)
    assert_close(optrules.state_dict(updates)["svrg.mean[w]"], 2.8, 1e-5)


def test_svrg_is_a_rule_and_a_wrapper():
    assert svrg(learning_rate=0.1) == svrg(sgd(learning_rate=0.1)) == optrules.get("SVRG", lr=0.1)
    assert clip(svrg) == optrules.from_config("clip(svrg)") == clip(svrg(sgd))
    assert optrules.from_config({"name": "svrg", "wrappers": ["clip"]}) == clip(svrg)
    assert optrules.from_config({"name": "adam", "wrappers": ["svrg"]}) == svrg(adam)


def test_sam_takes_the_gradient_uphill_and_other_wrappers_see_that_one():
    for rule, factor in [(sam(sgd, 0.5), 5.5), (clip(sam(sgd, 0.5), 5.2), 5.2), (sam(sgd, 0), 5)]:
        a, b = shared(3.0), shared(np.array([4], "float32"))
        stepper(rule, (a**2 + (b**2).sum()) / 2, [a, b], learning_rate=0.1)()
        assert_close([a.get_value(), b.get_value()], [3 - 0.06 * factor, 4 - 0.08 * factor], 1e-6)


@pytest.mark.parametrize("name", ["sam", "svrg", "line_search"])
def test_every_evaluation_sees_the_same_draws(name):
    w = shared(np.zeros(3))
    rng = shared(np.random.default_rng(0))
    after, noise = pt.random.normal(size=(2 * w).shape, rng=rng).owner.outputs
    loss = ((w - noise) ** 2).sum() / 2
    updates = getattr(optrules, name)(sgd(learning_rate=1))(loss, w)
    if name == "svrg":
        pytensor.function([], [], updates=svrg.snapshot((w**2).sum(), updates), mode=PYTHON)()
    step = pytensor.function([], noise, updates={**updates, rng: after}, mode=PYTHON)
    for wanted in np.random.default_rng(0).standard_normal((3, 3)):
        w.set_value(np.zeros(3))
        assert_close(step(), wanted)
        factor = {"sam": 1 + 0.05 / np.linalg.norm(wanted), "svrg": 0, "line_search": 1}[name]
        assert_close(w.get_value(), factor * wanted)


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        ("float64", PYTHON),
        ("float32", PYTHON),
        pytest.param("float64", "JAX", marks=[*JAX.marks, pytest.mark.slow]),
    ],
)
def test_natural_gradient_matches_the_closed_form(dtype, mode):
    root, slope = normal(0, [(12, 12), (12,)])
    metric, a, b = (
        root @ root.T + np.eye(12),
        shared(np.ones(4, dtype), shape=(4,)),
        shared(np.ones((2, 4), dtype), shape=(2, 4)),
    )
    x = pt.concatenate([a, b.ravel()])
    change = x - disconnected_grad(x)
    step = stepper(
        natural_gradient,
        x @ slope,
        [a, b],
        mode=mode,
        constraint=change @ metric @ change / 2,
        limit=0.3,
    )
    s = np.linalg.solve(metric, slope)
    for count in range(1, 6):
        step()
        found = np.append(a.get_value(), b.get_value())
        assert_close(
            found,
            1 - count * np.sqrt(0.6 / (s @ slope)) * s,
            0,
            1e-9 if dtype == "float64" else 1e-3,
        )


def test_natural_gradient_never_breaks_its_constraint():
    logits, old, limit = shared(np.zeros(5)), pt.dvector(), shared(1.0)
    costs, logp = np.array([0, 1, 3, 0.5, 2]), pt.special.log_softmax(logits, axis=0)
    kl = (pt.exp(old) * (old - logp)).sum()
    step = stepper(
        natural_gradient, pt.exp(logp) @ costs, logits, [old], constraint=kl, limit=limit
    )

    @settings(max_examples=30)
    @given(st.integers(0, 1000), st.sampled_from([1e-4, 0.1, 5]))
    def check(seed, most):
        logits.set_value(2 * normal(seed, [5])[0]), limit.set_value(most)
        before = logp.eval(mode=PYTHON)
        step(before)
        after = logp.eval(mode=PYTHON)
        assert 0 < np.exp(before) @ (before - after) <= most
        assert np.exp(after) @ costs < np.exp(before) @ costs

    check()


def test_natural_gradient_stays_put_when_no_trial_helps():
    x = shared(1e-9)
    change = x - disconnected_grad(x)
    stepper(natural_gradient, x**2, x, constraint=change**2, max_trials=3)()
    assert x.get_value() == 1e-9


def test_what_cannot_work_is_refused_with_the_reason():
    w, v, g = shared(np.ones(2), "w"), shared(np.ones(2), "v"), pt.dvector()
    loss, natural = (w**2 + v).sum(), natural_gradient(constraint=(w**2).sum())
    for rule in (svrg, sam(adam), lbfgs, line_search(adam), natural):
        for options in ({}, {"loss": pt.dscalar()}):
            with pytest.raises(ValueError, match=r"at other parameter values.* Give it the loss"):
                rule([g], [w], **options)
    for call, reason in [
        (lambda: lbfgs([2 * w], [w]), "gradients alone"),
        (lambda: natural_gradient(loss, w), "needs constraint="),
        (lambda: natural(loss, [w, v]), "depend on every parameter"),
        (lambda: natural_gradient(constraint=w), "symbolic float scalar"),
        (lambda: optrules.penalty(lbfgs, l2=1)(loss, w), "leave penalty out"),
        (lambda: line_search(optrules.accumulate(sgd, 2))(loss, w), "leave accumulate out"),
        (lambda: optrules.sparse_rows(lbfgs, {w: [0]})(loss, w), "needs the whole of w"),
        (lambda: optrules.sparse_rows(svrg, {w: [0]})(loss, w), "every row"),
        (lambda: line_search(optrules.box(sgd, 0, 1))(loss, w), "Put box outside"),
        (lambda: svrg.snapshot(loss, adam(loss, w)), "updates that svrg returned"),
        (lambda: optrules.gpu.source(sam(adam)), "bare gradient inputs"),
    ]:
        with pytest.raises((TypeError, ValueError), match=reason):
            call()


def test_a_recurrent_loss_can_be_searched_and_pickled():
    w = shared(0.5)
    powers = pytensor.scan(
        lambda h, w: h * w, None, pt.ones(()), w, n_steps=3, return_updates=False
    )
    step = pickle.loads(pickle.dumps(stepper(lbfgs, (powers[-1] - 8) ** 2, w)))
    assert [step() for _ in range(12)][-1] < 1e-15


def test_a_search_gives_scan_no_deprecated_mode():
    w = shared(1.0)
    nodes = stepper(lbfgs, w**2, w).maker.fgraph.apply_nodes
    (loop,) = [node.op for node in nodes if isinstance(node.op, Scan)]
    assert loop.mode is None or not hasattr(loop, "link_mode")
