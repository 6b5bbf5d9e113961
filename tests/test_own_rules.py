"""Rules and wrappers written as users write them."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from catalogue import PRINTABLE
from formulas import FUSABLE, OPAQUE, assert_every_operation_matches, from_formula
from harness import JAX, NUMBA, PATHS, Run, assert_close, fused_steps, normal, python

import optrules
from optrules import adam, clip, momentum, nan_guard, rule, sgd, wrapper
from optrules.plan.stages import plan


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


def test_a_new_rule_gets_validation_configs_and_fusion():
    @rule
    def signum(p, g, state, t, *, learning_rate=0.1, beta1=0.5, signed=True, power=1):
        assert list(range(power)) == [0]
        state.m = beta1 * state.m + (1 - beta1) * g
        return -learning_rate * (pt.sign(state.m) if signed else state.m)

    stack = optrules.from_config("clip(Signum(lr='0.25', signed='true', power='1'))")
    assert stack == clip(signum(learning_rate=0.25))
    assert optrules.from_config(optrules.to_config(stack)) == stack
    assert "signum" in optrules.names()
    for options in ({"learning_rate": -1}, {"beta1": 1}, {"signed": 2}, {"bet": 0}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            signum(**options)
    run = Run(stack, [1, 1])
    assert_close(run.step([3, -4]), [0.75, 1.25])
    assert len(fused_steps(run.function)) == 1


def test_a_name_that_is_taken():
    with pytest.warns(UserWarning, match="now means"):

        @rule
        def sgd(p, g, state, t):
            return -g

    assert optrules.get("sgd") == sgd != optrules.sgd
    assert pickle.loads(pickle.dumps(optrules.sgd)) == optrules.sgd
    with pytest.raises(ValueError, match="Rename"):
        optrules.to_config(optrules.sgd)


def test_pickle_never_swaps_one_rule_for_another():
    first, _ = from_formula(abs), from_formula(max)
    with pytest.raises((pickle.PicklingError, AttributeError), match="local"):
        pickle.dumps(first)


def test_a_rule_from_a_script_pickles():
    pytest.importorskip("cloudpickle")
    script = """
import pickle, cloudpickle, optrules
@optrules.rule
def mine(p, g, state, t, *, learning_rate: optrules.Fraction = 0.5):
    return -learning_rate * g
stack = optrules.clip(mine(learning_rate=0.25), 10)
assert pickle.loads(pickle.dumps(stack)) == stack
print(cloudpickle.dumps(stack).hex())
"""
    stack = pickle.loads(bytes.fromhex(python("-c", script)))
    assert Run(stack, 1).step(2) == 0.5


def fused_and_plain(rule, shapes, dtype, **options):
    runs = [
        Run(rule, *normal(0, shapes, dtype), **options),
        Run(rule, *normal(0, shapes, dtype), fused=False),
    ]
    for run in runs:
        for seed in (1, 2, 3):
            run.step(*normal(seed, shapes, dtype))
    assert_close(
        runs[0].values, runs[1].values, *((1e-4, 1e-5) if dtype == "float32" else (1e-10, 1e-12))
    )
    return runs[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_operation_matches_pytensor_on_awkward_values(dtype):
    run = assert_every_operation_matches(Run, dtype)
    assert len(run.function.maker.fgraph.apply_nodes) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUSABLE)
def test_elementwise_work_and_reductions_make_one_op(name, dtype):
    run = fused_and_plain(from_formula(FUSABLE[name]), [(3, 4), (3, 4), (1, 5), (1, 1)], dtype)
    assert len(run.function.maker.fgraph.apply_nodes) == 1


@pytest.mark.parametrize("name", OPAQUE)
@pytest.mark.parametrize("mode", ["FAST_COMPILE", JAX])
def test_other_nodes_stay_between_fused_ops(name, mode):
    stack = clip(nan_guard(momentum(from_formula(OPAQUE[name]))), 3)
    fused_and_plain(stack, [(3, 4), (3, 4), (2, 4)], "float32", mode=mode)


def test_a_matrix_product_in_place():
    run = fused_and_plain(
        clip(from_formula(OPAQUE["product"])), [(3, 4), (3, 4)], "float64", mode=NUMBA
    )
    assert len(fused_steps(run.function)) == 2


@pytest.mark.parametrize("name", [*(x.name for x in PRINTABLE if x.role == "rule"), "masks"])
def test_float32_element_loops_hold_no_float64(name):
    base = (
        from_formula(FUSABLE[name])
        if name in FUSABLE
        else optrules.get(name, lr=pytensor.shared(0.1))
    )
    run = Run(clip(nan_guard(momentum(base), "shrink")), np.ones(5, "float32"))
    (op,) = fused_steps(run.function)
    dtypes = {
        x.dtype for loop in plan(op.flow).stages[-1] if loop.shape for x in loop.kernel.instructions
    }
    assert dtypes == {"float32", "bool"}


def test_state_with_other_starts_and_shapes(path):
    @rule
    def factored(p, g, state, t):
        state.declare(scale=2, rows=np.ones(p.type.shape[0], p.dtype), count=np.array(5))
        state.rows = state.rows + g.sum(axis=1)
        state.count = state.count + 1
        return state.scale * state.rows[:, None] * state.count + 0 * g

    run = Run(factored, np.zeros((2, 3)), np.zeros((1, 2)), **path)
    assert_close(run.step(np.ones((2, 3)), np.ones((1, 2))), [48, 36])
    assert run.state("factored.count").tolist() == [6, 6]


def test_the_loss_survives_wrappers(path):
    @rule
    def polyak(p, g, state, t, *, loss):
        return -loss / (g**2).sum() * g

    p = pytensor.shared(np.array([3.0, 4]))
    loss, stack = (p**2).sum(), clip(nan_guard(polyak), 100)
    fused = path.get("fused", True)
    for updates in (stack(loss, p, fused=fused), stack([2 * p], p, loss=loss, fused=fused)):
        assert_close(updates[p].eval(mode=path.get("mode", "FAST_COMPILE")), [1.5, 2])
    with pytest.raises(TypeError, match="polyak needs the loss"):
        stack([2 * p], p)


def test_a_wrapper_can_mix_tensors(path):
    @wrapper
    def swap(inner, params, grads, state, t):
        total = pt.sqrt(sum((g**2).sum() for g in grads))
        a, b = inner([g / total for g in grads])
        state.seen = state.seen + total
        return [params[1] - params[0] + a * state.seen, params[0] - params[1] + b]

    run = Run(swap(sgd(learning_rate=1)), [1, 2], [10, 20], **path)
    assert_close(run.step([3, 0], [0, 4]), [[7, 20], [1, 1.2]])


def test_a_wrapper_can_hold_the_rule_back(path):
    @wrapper
    def every_other(inner, params, grads, state, t, decay=0.0):
        state.calls = state.calls + 1
        steps = inner(grads, when=pt.eq(state.calls % 2, 0))
        return [u - inner.learning_rate * decay * p for p, u in zip(params, steps, strict=True)]

    run = Run(every_other(adam(learning_rate=lambda k: 0.1 / (k + 1))), [1, 1], **path)
    assert_close([run.step([1, 1])[0] for _ in range(4)], [1, 0.9, 0.9, 0.85], 1e-7)
    assert_close(Run(every_other(sgd, 10), [1, 1], **path).step([1, 1]), 0.9)


def test_a_random_draw_is_fresh_each_step():
    @wrapper
    def noisy(inner, params, grads, state, t):
        stream = pt.random.RandomStream(0)
        return inner([g + stream.normal(size=g.shape) for g in grads])

    fused, plain = (Run(clip(noisy(sgd)), np.zeros(50), fused=x) for x in (True, False))
    first, second = fused.step(np.zeros(50)), fused.step(np.zeros(50))
    assert_close([first, second], [plain.step(np.zeros(50)), plain.step(np.zeros(50))])
    assert not np.allclose(second, 2 * first)


@pytest.mark.parametrize(
    ("decorate", "function", "message"),
    [
        (rule, lambda p, g: g, r"must start with \(p, g, state, t\)"),
        (rule, lambda p, g, state, t, *, fused=1: g, "cannot declare"),
        (rule, lambda p, g, state, t: None, "must be a tensor"),
        (rule, lambda p, g, state, t: g[:1], r"must have shape \(2,\)"),
        (rule, lambda p, g, state, t: state.m + state.declare(m=1), "before it is used"),
        (rule, lambda p, g, state, t: state.declare(m=p), "number or a NumPy array"),
        (rule, lambda p, g, state, t: state.declare(m=np.zeros(2, "float16")), "cannot be float16"),
        (wrapper, lambda inner, params, grads, state, t: grads, "must call inner"),
        (wrapper, lambda inner, params, grads, state, t: inner(inner(grads)), "only once"),
        (wrapper, lambda inner, params, grads, state, t: inner([]), "one for each"),
        (wrapper, lambda inner, params, grads, state, t: inner(grads, when=grads[0] > 0), "scalar"),
    ],
)
def test_mistakes_in_a_definition_are_explained(decorate, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        made = decorate(function)
        Run(made if decorate is rule else made(sgd), [1, 1])
