"""The parts around NUTS, against ArviZ and finite differences."""

from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, signal, sparse

from optrules.variational.chains import representative
from optrules.variational.diagnostics import diagnose
from optrules.variational.funnels import Funnel
from optrules.variational.gaussian import Gaussian, Mixing
from optrules.variational.whitened import Whitened


@pytest.mark.parametrize(("memory", "offset"), [(0, 0), (0.9, 0), (0.5, 1)])
def test_the_diagnostics_are_arvizs(memory, offset):
    arviz = pytest.importorskip("arviz")
    noise = np.random.default_rng(0).standard_normal((4, 1000))
    draws = signal.lfilter([1], [1, -memory], noise) + offset * np.c_[[1, 0, 0, 0]]
    found, named = diagnose(draws[..., None], draws[..., None]), arviz.convert_to_dataset(draws)

    def theirs(function, **options):
        return float(function(named, **options)["x"])

    assert_close(found.r_hat, theirs(arviz.rhat), 0.01)
    size = min(theirs(arviz.ess), theirs(arviz.ess, method="tail", prob=(0.05, 0.95)))
    assert_close(found.size, size, 0.15)
    assert_close(found.sd_error * draws.std(), theirs(arviz.mcse, method="sd"), 0.15)


def random_fit(rng):
    """With two dense entries, and two groups of two."""
    forward = np.eye(6)
    forward[2:, 2:] += np.kron(np.eye(2), np.ones((2, 2))) * rng.uniform(-0.4, 0.4, (4, 4))
    mixing = Mixing(sparse.csr_array(forward), sparse.csr_array(np.linalg.inv(forward)))
    columns, diagonal = np.eye(6, 2) + rng.uniform(-0.3, 0.3, (6, 2)), np.r_[0, 0, 1, 2, 0.5, 1]
    return Gaussian(rng.standard_normal(6), np.arange(2), columns, diagonal, rng.random(), mixing)


class Quartic(SimpleNamespace):
    def at(self, x):
        return -(x**4).sum(axis=-1) / 40, -(x**3) / 10

    __call__ = at


@settings(max_examples=10)
@given(st.integers(0, 99), st.sampled_from(["funnel", "modes"]))
def test_the_whitened_density_has_the_right_gradient_and_jacobian(seed, kind):
    rng = np.random.default_rng(seed)
    fits, u = [random_fit(rng) for _ in range(3)], rng.standard_normal(6)
    assert_close(fits[0].standardized(fits[0].points(u)), u, 1e-9)
    rates, shifts = rng.uniform(-0.5, 0.5, (2, 2, 6)) * (np.arange(6) > 1)
    funnel = Funnel(np.arange(2), rates, shifts, rng.random((2, 2)), np.array([[2, 4], [3, 5]]))
    target = Whitened(Quartic(), fits, [0, 1, 2])
    if kind == "funnel":
        target = Whitened(Quartic(), fits[:1], [0], funnel)
        jacobian = optimize.approx_fprime(u, lambda x: funnel.forward(x)[0])
        assert_close(funnel.forward(u)[1](u)[0], np.linalg.slogdet(jacobian)[1], 0, 1e-5)
    assert_close(target(u)[1], optimize.approx_fprime(u, lambda x: target(x)[0]), 1e-4, 1e-4)


def test_the_draws_that_are_kept_are_evenly_spread_and_like_the_rest():
    rng = np.random.default_rng(0)
    values = rng.standard_t(4, (4, 2000, 1))
    places = representative(values, 1000, rng)
    assert (places // 8 == np.arange(1000)).all()
    assert_close(values.ravel()[places].std(), values.std(), 0.02)


def test_balanced_draws_have_exact_covariances_within_groups():
    """Any error there is a false slope along a hierarchy's ridge, which adds up over the groups."""
    q, table = Gaussian.around(np.zeros(32), np.arange(2), 1.0), np.arange(2, 32).reshape(3, 10).T
    z = q.balanced_draws(np.random.default_rng(0), [table])
    for group in table:
        entries = z[:, [0, 1, *group]]
        assert_close(entries.T @ entries / len(z), np.eye(5), 0, 1e-12)
