"""One run of 30 steps, for our rules and for their peers."""

from itertools import product

import numpy as np
import pytest
from catalogue import FIRST_ORDER
from harness import Run, normal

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


def with_torch(name, **options):
    torch = pytest.importorskip("torch")
    params = [torch.tensor(x) for x in START]
    peer = getattr(torch.optim, name)(params, **options)
    for grads in GRADIENTS:
        for p, g in zip(params, grads, strict=True):
            p.grad = torch.tensor(g)
        peer.step()
    return [p.numpy() for p in params]
