"""Many steps against NumPy transcriptions, optax and PyMC."""

from itertools import product

import numpy as np
import pytest
import reference
from catalogue import FIRST_ORDER
from harness import Run, assert_close, loss_of, normal

import optrules
from optrules import adadelta, adam, clip, momentum, nan_guard, rmsprop, sgd
from optrules.schedules import cosine

SHAPES = [(4, 3), (7,), ()]
START, GRADIENTS = normal(0, SHAPES), [normal(seed, SHAPES) for seed in range(1, 31)]
BOTH = [False, True]


def grid(name, **choices):
    return [(name, dict(zip(choices, each, strict=True))) for each in product(*choices.values())]


OPTIONS = [
    *((name, {}) for name in FIRST_ORDER),
    *grid("sgd", learning_rate=[0.3], momentum=[0, 0.7], nesterov=BOTH),
    *grid(
        "adam",
        beta1=[0.6],
        beta2=[0.8],
        epsilon=[0.01],
        amsgrad=BOTH,
        epsilon_in_root=BOTH,
        bias_correction=["moments", "rate", None],
    ),
    *grid("adam", beta1=[0], beta2=[0]),
    *grid(
        "rmsprop",
        rho=[0.7],
        epsilon=[0.01],
        centered=BOTH,
        momentum=[0.5],
        nesterov=BOTH,
        epsilon_in_root=BOTH,
    ),
    *grid("adadelta", learning_rate=[0.5], rho=[0.6], epsilon=[1e-3]),
    *grid(
        "adasecant",
        learning_rate=[0.5],
        decay=[0.75],
        damping=[1e-3],
        gamma_clip=[0.5],
        rate_clip=[0.4],
        adagrad=BOTH,
        warmup=[4],
    ),
    *grid("adagrad", epsilon=[0.1], epsilon_in_root=[False]),
    *grid("adamw", weight_decay=[0.3], beta1=[0.5], amsgrad=[True], bias_correction=["rate"]),
    *grid("adamax", beta1=[0.5], beta2=[0.6], epsilon=[0.1]),
    *grid("nadam", beta1=[0.5], beta2=[0.6], epsilon=[0.1], momentum_decay=[0.3]),
    *grid("eve", beta1=[0.5], beta2=[0.6], beta3=[0.7], limit=[3], min_loss=[-2]),
    *grid("adamdelta", beta1=[0.5], beta2=[0.6], epsilon=[0.1], rho=[0.7], delta=[0.01]),
    *grid("smorms3", learning_rate=[0.2], epsilon=[0.01]),
    *grid("adagrad_window", n_win=[1, 4], epsilon=[0.3], include_current=BOTH),
    *grid("adagain", beta1=[0.5], beta2=[0.6], gain_rate=[0.3], limit=[1.5]),
    ("adam", {"learning_rate": cosine(0.1, 20, 0.01), "beta1": lambda k: 0.9 - 0.5 / (k + 1)}),
]


def final(rule, start=START, gradients=GRADIENTS, **options):
    run = Run(rule, *start, **options)
    for grads in gradients:
        run.step(*grads)
    return run.values


@pytest.mark.parametrize("fused", BOTH)
@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_against_numpy(name, options, fused):
    if name == "soap":  # A first gradient that is not square leaves some eigenvectors open.
        options = {"max_size": 3, "every": 4}
    model, losses = getattr(reference, name)(**options), list(map(loss_of, GRADIENTS))
    wanted = reference.trajectory(model, START, GRADIENTS, losses)
    tolerance = 1e-8 if name == "adasecant" else 1e-12
    assert_close(final(optrules.get(name, **options), fused=fused), wanted, tolerance, tolerance)


@pytest.mark.parametrize("name", sorted(set(FIRST_ORDER) - {"adasecant"}))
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


def optax_steps(make, start, gradients):
    """The parameters and the state after each step."""
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    with jax.enable_x64():
        peer, params, seen = make(optax), [jax.numpy.array(x) for x in start], []
        state, update = peer.init(params), jax.jit(peer.update)
        for grads in gradients:
            steps, state = update(grads, state, params)
            params = optax.apply_updates(params, steps)
            seen.append(jax.tree.map(np.array, (params, state)))
    return seen


def with_optax(make, gradients=GRADIENTS):
    return optax_steps(make, START, gradients)[-1][0]


@pytest.mark.parametrize("rule", AGAINST_OPTAX, ids=repr)
def test_against_optax(rule):
    gradients = list(GRADIENTS)
    if "nan_guard" in repr(rule):
        gradients[3] = [np.nan * g for g in gradients[3]]
    params = with_optax(AGAINST_OPTAX[rule], gradients)
    # optax computes its schedules in float32.
    tolerance = 1e-6 if "cosine" in repr(rule) else 1e-10
    assert_close(final(rule, gradients=gradients), params, tolerance, tolerance)


def with_torch(name, **options):
    torch = pytest.importorskip("torch")
    params = [torch.tensor(x) for x in START]
    peer = getattr(torch.optim, name)(params, **options)
    for grads in GRADIENTS:
        for p, g in zip(params, grads, strict=True):
            p.grad = torch.tensor(g)
        peer.step()
    return [p.numpy() for p in params]


@pytest.mark.parametrize("name", ["NAdam", "Rprop", "RAdam"])
def test_against_torch(name):
    # torch holds NAdam's product in float32.
    assert_close(final(optrules.get(name)), with_torch(name), 1e-7)
