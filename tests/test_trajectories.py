"""Many steps against NumPy transcriptions, optax and PyMC."""

from itertools import product

import numpy as np
import pytest
import reference
from harness import Run, assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st

import optrules
from optrules import adadelta, adam, clip, momentum, nan_guard, rmsprop, sgd
from optrules.schedules import cosine

SHAPES = [(4, 3), (7,), ()]
START, GRADIENTS = normal(0, SHAPES), [normal(seed, SHAPES) for seed in range(1, 31)]
BOTH = [False, True]


def grid(name, **choices):
    return [(name, dict(zip(choices, each, strict=True))) for each in product(*choices.values())]


OPTIONS = [
    *((name, {}) for name in optrules.names()),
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
    wanted = reference.trajectory(getattr(reference, name)(**options), START, GRADIENTS)
    tolerance = 1e-8 if name == "adasecant" else 1e-12
    assert_close(final(optrules.get(name, **options), fused=fused), wanted, tolerance, tolerance)


@pytest.mark.parametrize("name", ["sgd", "adam", "rmsprop", "adadelta"])
def test_float32_steps_keep_their_digits(name):
    start, gradients = [np.zeros(50, "float32")], [[np.ones(50)]] * 5
    wanted = reference.trajectory(getattr(reference, name)(), start, gradients)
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
    clip(adam, 4.5): lambda o: o.chain(o.clip_by_global_norm(4.5), o.adam(1e-3)),
    nan_guard(adam): lambda o: o.apply_if_finite(o.adam(1e-3), 100),
}


@pytest.mark.parametrize("rule", AGAINST_OPTAX, ids=repr)
def test_against_optax(rule):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    gradients = list(GRADIENTS)
    if "nan_guard" in repr(rule):
        gradients[3] = [np.nan * g for g in gradients[3]]
    with jax.enable_x64():
        peer, params = AGAINST_OPTAX[rule](optax), [jax.numpy.array(x) for x in START]
        state, update = peer.init(params), jax.jit(peer.update)
        for grads in gradients:
            steps, state = update(grads, state, params)
            params = optax.apply_updates(params, steps)
    # optax computes its schedules in float32.
    tolerance = 1e-6 if "cosine" in repr(rule) else 1e-10
    assert_close(final(rule, gradients=gradients), params, tolerance, tolerance)


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (adam(bias_correction="rate"), "adam"),
        (rmsprop(learning_rate=1), "rmsprop"),
        (adadelta, "adadelta"),
    ],
)
def test_against_pymc(rule, name):
    assert_close(final(rule), final(getattr(pytest.importorskip("pymc"), name)), 1e-9)


WRAPPERS = st.sampled_from(
    [
        *grid("clip", max_norm=[0.5, 100]),
        *grid("nan_guard", on_bad=["skip", "zero", "shrink"], max_norm=[None, 7.3]),
        *grid("momentum", beta=[0.5], nesterov=BOTH),
        *grid("max_norm", limit=[1.2], axis=[None, -1, (0, 1)]),
    ]
)
TENSORS = st.tuples(
    st.lists(st.sampled_from([1, 2, 3, 9, 17, 0]), max_size=3).map(tuple),
    st.sampled_from(["float32", "float64"]),
)


@settings(max_examples=30)
@given(
    st.sampled_from(OPTIONS),
    st.lists(WRAPPERS, max_size=4),
    st.lists(TENSORS, min_size=1, max_size=4),
)
def test_random_stacks_agree_fused_plain_and_in_numpy(base, wrappers, tensors):
    rule, model = optrules.get(base[0], **base[1]), getattr(reference, base[0])(**base[1])
    for name, options in wrappers:
        rule = getattr(optrules, name)(rule, **options)
        model = getattr(reference, name)(model, **options)

    def draw(seed):
        values = normal(seed, [shape for shape, _ in tensors])
        return [x.astype(dtype) for x, (_, dtype) in zip(values, tensors, strict=True)]

    gradients = [draw(seed) for seed in range(1, 7)]
    if any(name == "nan_guard" for name, _ in wrappers):
        gradients[1][0].flat[:1], gradients[4][-1].flat[-1:] = np.nan, -np.inf
    wanted = reference.trajectory(model, draw(0), gradients)
    tolerance = 1e-3 if any(dtype == "float32" for _, dtype in tensors) else 1e-9
    fused, plain = (final(rule, draw(0), gradients, fused=x) for x in (True, False))
    assert_close(fused, plain, tolerance, tolerance / 10)
    assert_close(fused, wanted, tolerance, tolerance / 10)
