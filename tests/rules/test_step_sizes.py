"""Steps stay near the rate on awkward gradients, and do not stall at a large start."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from catalogue import FIRST_ORDER
from harness import PYTHON, Run, assert_close, normal

import optrules

RATE, SHAPE, STEPS = 0.01, (6, 5), 45
# By their papers, these rules' steps are not a bounded multiple of the rate.
UNBOUNDED = {
    "sgd": "it is in proportion to the gradient",
    "radam": "its first steps are sgd's",
    "adabelief": "it divides by the gradient's spread, which may be 0",
    "graves_rmsprop": "so does this",
    "rprop": "its step sizes grow up to max_step_size",
    "adasecant": "it estimates a rate, up to rate_clip",
    "prodigy": "it estimates a rate",
}
BOUNDED = [x for x in FIRST_ORDER if x not in UNBOUNDED]
BOUNDED += ["decorrelate(adam, after=3)", "soap(every=3, beta1=0.9, beta2=0.999)"]


def awkward_gradients():
    rng, (left, right) = np.random.default_rng(0), normal(0, [(2, 6, 1), (2, 1, 5)])
    dense, rows = rng.standard_normal((STEPS, *SHAPE)), np.eye(6)[:, :, None] * np.ones(5)
    time = np.arange(STEPS)[:, None, None]
    return {
        "sparse": dense * (rng.random(dense.shape) < 0.05),
        "one row and then another": rows[[0] + [1] * 9 + [0] * 15 + [4] * 20],
        "rank one": 1e6 * (left * right)[[0] * STEPS],
        "rank one, turning": (left * right)[[0] * 19 + [1] * 26],
        "suddenly large": dense * np.where(time < 29, 1e-6, 1e6),
        "suddenly small": dense * np.where(time < 9, 1e6, 1e-6),
    }


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("text", BOUNDED)
def test_no_step_is_far_above_the_rate(text, dtype):
    start = [np.ones(SHAPE, dtype), np.ones(30, dtype)]
    run = Run(optrules.from_config(text), *start, learning_rate=RATE)
    # Each entry of Wᵀ·u is a sum of up to 30 of the rule's steps.
    most = 30 if "decorrelate" in text else 10
    for name, gradients in awkward_gradients().items():
        optrules.reset(run.updates)
        for t, g in enumerate(gradients):
            for p, x in zip(run.params, start, strict=True):
                p.set_value(x)
            largest = max(abs(x - 1).max() for x in run.step(g, g.ravel()))
            assert largest < most * RATE, (name, t)


def test_soap_keeps_its_second_moments_when_its_basis_changes():
    table, i = pytensor.shared(np.zeros((3, 1))), pt.lscalar()
    updates = optrules.soap(((table[i] - 1) ** 2).sum(), table)
    step = pytensor.function([i], [], updates=updates, mode=PYTHON)
    for row in [0, *[1] * 9, 0]:
        step(row)
    assert_close(table.get_value()[1], 0.03, 0.03)


@pytest.mark.parametrize("start", [50, 5e4])
@pytest.mark.parametrize(
    "text",
    [
        "prodigy",
        "advi(500)",
        "lbfgs",
        pytest.param("line_search(sgd)", marks=pytest.mark.slow),
        "adasecant",
        "rprop",
    ],
)
def test_a_rule_that_finds_its_own_rate_leaves_a_large_float32_start(text, start):
    w, b = pytensor.shared(np.float32(start)), pytensor.shared(np.float32(0))
    loss = (w - np.float32(start + 10)) ** 2 + (b - np.float32(1e-7)) ** 2
    updates = optrules.from_config(text)(loss, [w, b])
    step = pytensor.function([], [], updates=updates, mode=PYTHON)
    for _ in range(500):
        step()
    assert_close(w.get_value() - start, 10, 0.01)
