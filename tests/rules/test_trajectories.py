"""Many steps against NumPy transcriptions, optax and PyMC."""

import numpy as np
import pytest
import reference
from catalogue import FIRST_ORDER
from harness import assert_close, loss_of
from trajectories import GRADIENTS, OPTIONS, START, final, with_optax, with_torch

import optrules
from optrules import adadelta, adam, clip, momentum, nan_guard, rmsprop, sgd
from optrules.schedules import cosine

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize("fused", [pytest.param(True, marks=pytest.mark.fast), False])
@pytest.mark.parametrize(("name", "options"), OPTIONS)
@pytest.mark.slow_on_oldest
def test_against_numpy(name, options, fused):
    if name == "soap":  # A first gradient that is not square leaves some eigenvectors open.
        options = {"max_size": 3, "every": 4}
    model, losses = getattr(reference, name)(**options), list(map(loss_of, GRADIENTS))
    wanted = reference.trajectory(model, START, GRADIENTS, losses)
    tolerance = 1e-8 if name == "adasecant" else 1e-12
    assert_close(final(optrules.get(name, **options), fused=fused), wanted, tolerance, tolerance)


@pytest.mark.parametrize("name", sorted(set(FIRST_ORDER) - {"adasecant"}))
@pytest.mark.fast
def test_float32_steps_keep_their_digits(name):
    start, gradients = [np.zeros(50, "float32")], [[np.ones(50)]] * 5
    wanted = reference.trajectory(getattr(reference, name)(), start, gradients, [51] * 5)
    assert_close(final(optrules.get(name), start, gradients), wanted, 1e-6)


AGAINST_OPTAX = {
    sgd(momentum=0.8, nesterov=True): lambda o: o.sgd(0.01, 0.8, nesterov=True),
    momentum(sgd, 0.8): lambda o: o.sgd(0.01, 0.8),
    adam: lambda o: o.adam(1e-3),
    adam(epsilon_in_root=True): lambda o: o.adam(1e-3, eps=0, eps_root=1e-8),
    adam(learning_rate=cosine(0.1, 20)): lambda o: o.adam(o.cosine_decay_schedule(0.1, 20)),
    rmsprop(centered=True, momentum=0.5): lambda o: o.rmsprop(
        1e-3, eps=1e-6, centered=True, momentum=0.5
    ),
    rmsprop(epsilon_in_root=False): lambda o: o.rmsprop(1e-3, eps=1e-6, eps_in_sqrt=False),
    adadelta: lambda o: o.adadelta(1.0, rho=0.95),
    optrules.adagrad: lambda o: o.adagrad(0.01, 0, 1e-6),
    optrules.adamw: lambda o: o.adamw(1e-3, weight_decay=0.01),
    optrules.adamax: lambda o: o.adamax(2e-3),
    optrules.weight_decay(sgd, 0.3): lambda o: o.chain(o.add_decayed_weights(0.3), o.sgd(0.01)),
    optrules.clip_value(adam, 0.5): lambda o: o.chain(o.clip(0.5), o.adam(1e-3)),
    optrules.clip_adaptive(sgd, 0.5): lambda o: o.chain(o.adaptive_grad_clip(0.5), o.sgd(0.01)),
    optrules.accumulate(optrules.adamw, 3): lambda o: o.MultiSteps(
        o.adamw(1e-3, weight_decay=0.01), 3
    ),
    clip(adam, 4.5): lambda o: o.chain(o.clip_by_global_norm(4.5), o.adam(1e-3)),
    nan_guard(adam): lambda o: o.apply_if_finite(o.adam(1e-3), 100),
}


@pytest.mark.parametrize("rule", AGAINST_OPTAX, ids=repr)
def test_against_optax(rule):
    gradients = list(GRADIENTS)
    if "nan_guard" in repr(rule):
        gradients[3] = [np.nan * g for g in gradients[3]]
    params = with_optax(AGAINST_OPTAX[rule], gradients)
    # optax computes its schedules in float32.
    tolerance = 1e-6 if "cosine" in repr(rule) else 1e-10
    assert_close(final(rule, gradients=gradients), params, tolerance, tolerance)


@pytest.mark.parametrize("name", ["NAdam", "Rprop", "RAdam"])
@pytest.mark.needs_torch
def test_against_torch(name):
    # torch holds NAdam's product in float32.
    assert_close(final(optrules.get(name)), with_torch(name), 1e-7)
