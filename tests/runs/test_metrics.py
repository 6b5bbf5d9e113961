"""Watching a run."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import PATHS, Run

import optrules
from optrules import accumulate, adam, clip, metrics, nan_guard, partition, sgd

pytestmark = pytest.mark.fast


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


def test_a_bare_rule_has_a_step_and_a_rate():
    assert metrics(Run(adam, 1).updates) == {"step": 0, "learning_rate": 0.001}


def test_a_stack(path, monkeypatch):
    run = Run(clip(nan_guard(sgd(learning_rate=lambda k: 0.5**k))), [1], [1], [1], **path)
    monkeypatch.delattr(pytensor, "function")
    run.step([3], [4], [0])
    wanted = {"step": 1, "learning_rate": 0.5, "grad_norm": 5, "skipped": 0, "skipped_in_a_row": 0}
    assert metrics(run.function) == wanted | {"bad_gradients": []}
    run.step([np.nan], [1], [1]), run.step([2], [np.inf], [np.nan])
    wanted |= {"skipped": 2, "skipped_in_a_row": 2, "bad_gradients": ["b", "c"]}
    assert metrics(run.updates) == wanted
    run.step([0], [0], [0.5])
    wanted |= {"step": 2, "learning_rate": 0.25, "grad_norm": 0.5, "skipped_in_a_row": 0}
    assert metrics(run.updates) == wanted
    assert {type(x) for x in metrics(run.updates).values()} == {int, float, list}


def test_the_rate_follows_a_shared_variable_and_a_plateau():
    rate = pytensor.shared(0.25)
    run = Run(optrules.plateau(sgd(learning_rate=2 * rate), patience=1, window=1), 1)
    run.step(1), run.step(1), rate.set_value(4.0)
    assert metrics(run.updates)["learning_rate"] == 4


def test_a_rate_that_has_no_value_here():
    w = pytensor.shared(1.0)
    drawn = sgd(learning_rate=pt.random.RandomStream(0).uniform())(w**2, w)
    assert metrics(drawn)["learning_rate"] == metrics(drawn)["learning_rate"] > 0
    branching = sgd(learning_rate=lambda k: pytensor.ifelse(k < 1, 0.5, 0.25))
    assert metrics(branching(w**2, w))["learning_rate"] == 0.5
    for rule in (sgd(learning_rate=pt.dscalar()), clip(lambda g, p: {w: w - g[0]})):
        assert metrics(rule(w**2, w))["learning_rate"] is None
    with pytest.raises(ValueError, match="one rule, but these hold 2"):
        metrics(sgd(w**2, w) | adam(w**2, w))
    assert metrics(sgd(w**2, w) | optrules.running_average(pytensor.shared(0.0), w))["step"] == 0


def test_each_group_reports_under_its_name():
    run = Run(clip(partition({"a": accumulate(clip(sgd, 9), 2)}, adam), 9), 1, 1)
    run.step(3, 4), run.step(3, 4)
    assert metrics(run.updates) == {
        **{"step": 2, "learning_rate": 0.001, "grad_norm": 5},
        **{"group0.step": 1, "group0.learning_rate": 0.01, "group0.grad_norm": 3},
        **{"default.step": 2, "default.learning_rate": 0.001},
    }


def test_a_rate_that_the_rule_finds_is_shown():
    run = Run(optrules.prodigy, [1, 1])
    for _ in range(20):
        run.step([1, 1])
    assert metrics(run.updates)["d"] == run.state("prodigy.d") > 1e-5
    run = Run(optrules.eve(beta3=0.5), 1)
    run.step(1, loss=4), run.step(1, loss=1)
    assert metrics(run.updates)["d"] == 2


@pytest.mark.parametrize("name", ["natural_gradient", "lbfgs", "line_search"])
def test_a_search_that_gives_up_is_counted(name):
    w, slope = pytensor.shared(1.0), pt.dscalar()
    rule = {
        # With no slope, it has no curvature.
        "natural_gradient": optrules.natural_gradient(
            constraint=slope * (w - pytensor.gradient.disconnected_grad(w)) ** 2
        ),
        "lbfgs": optrules.lbfgs,
        "line_search": optrules.line_search(sgd),
    }[name]
    loss = w**2 * (1 if name == "natural_gradient" else slope)
    step = pytensor.function([slope], [], updates=rule(loss, w), mode="FAST_COMPILE")
    step(0), step(0)
    assert (w.get_value(), metrics(step)["failed_searches"]) == (1, 2)
    step(1)
    assert w.get_value() < 1
    assert metrics(step)["failed_searches"] == 2
