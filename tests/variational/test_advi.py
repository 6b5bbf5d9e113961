"""`advi` on gradients from a NumPy model of mean-field inference, with many fits in one tensor."""

import pickle

import numpy as np
import pytensor
import pytest
from harness import Run, assert_close

import optrules
from optrules import advi, from_config

pytestmark = [pytest.mark.oldest, pytest.mark.slow_on_oldest]


def fitted(rule, mean, sd, steps=10_000):
    """Matrices, so that each entry is a problem of its own."""
    run, rng = Run(rule, 0 * mean, 0 * mean), np.random.default_rng(0)
    for _ in range(steps):
        mu, rho = run.values
        noise, sigma = rng.standard_normal(mu.shape), np.logaddexp(0, rho)
        g = (mu + sigma * noise - mean) / sd**2
        run.function(g, (g * noise - 1 / sigma) * -np.expm1(-sigma))
    return (mu - mean) / sd, sigma / sd


def test_one_setting_serves_every_scale_with_no_bias_in_the_spread():
    sd = np.array([1e-6, 1e-4, 0.01, 11**-0.5, 100, 1e4, 1e6])[:, None] * np.ones(40)
    error, ratio = fitted(advi(), 60 * sd, sd)
    assert (error**2 / 2 + (ratio**2 - 1) / 2 - np.log(ratio)).max() < 0.02
    assert_close(ratio.mean(axis=1), 1, 0.01)


def test_the_window_is_biased_only_by_its_current_gradient():
    sd = np.full((1, 100), 11**-0.5)
    biased, fair = (
        fitted(optrules.adagrad_window(learning_rate=0.01, include_current=x), sd, sd, 3000)[1]
        for x in (True, False)
    )
    assert biased.mean() > 1.06
    assert_close(fair.mean(), 1, 0.02)


def test_it_stands_wherever_a_rule_can():
    assert advi(500) == advi(steps=500) == from_config("ADVI(steps=500)") != advi()
    assert from_config({"name": "advi", "steps": "500"}) == optrules.get("advi", steps=500)
    assert from_config(optrules.to_config(advi)) == from_config(advi) == advi()
    assert optrules.clip(advi) == from_config("clip(advi)") == optrules.clip(advi())
    assert pickle.loads(pickle.dumps(advi)) is advi
    w = pytensor.shared(np.zeros(2))
    assert_close(advi([np.ones(2)], [w], steps=9)[w].eval(mode="FAST_COMPILE"), -0.01)
    for steps in (0, 1.5, "many"):
        with pytest.raises((TypeError, ValueError), match="advi's steps"):
            advi(steps)


def test_a_fit_that_cannot_move_says_so():
    run = Run(advi, 1)
    with pytest.raises(FloatingPointError):
        for _ in range(501):
            run.step(np.nan)


def test_a_steady_gradient_is_not_mistaken_for_a_tiny_one():
    """That of a log scale is steady when the scale is far too small."""
    run, rng = Run(optrules.decorrelate(optrules.sgd), np.zeros(2)), np.random.default_rng(0)
    for _ in range(400):
        run.step([-1 + 1e-9 * rng.standard_normal(), rng.standard_normal()])
    assert_close(run.values[0][0], 4, 0.25)
