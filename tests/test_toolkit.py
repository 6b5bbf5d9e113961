"""Rules and wrappers written as users write them."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from catalogue import PRINTABLE
from formulas import FUSABLE, OPAQUE, assert_every_operation_matches, from_formula
from harness import JAX, NUMBA, PATHS, Late, Run, assert_close, fused_steps, normal, python

import optrules
from optrules import adam, clip, momentum, nan_guard, rule, sgd, toolkit, wrapper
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


def test_a_slots_name_means_nothing():
    @wrapper
    def tally(inner, params, grads, state, t):
        state.bad_gradients = state.bad_gradients + 1
        for p in params:
            state[p].declare(weight=np.array(1.0))
            state[p].average = 99
        return inner(grads)

    run = Run(optrules.ema(tally(sgd(learning_rate=1)), 0, only="a"), [1], [1])
    run.step([1], [1])
    with optrules.averaged(run.updates):
        assert_close(run.values, [0, 0])
    assert optrules.state_dict(run.updates)["tally.bad_gradients"] == 1
    assert "bad_gradients" not in optrules.metrics(run.updates)


@pytest.mark.parametrize("declared", [{}, {"ignores_zeros": True}])
def test_a_copy_of_clip_gives_the_same_numbers_around_sparse_rows(declared, path):
    @wrapper(**declared)
    def copy(inner, params, grads, state, t, max_norm=1.0):
        return inner(toolkit.shrink_to(grads, toolkit.norm(*grads), max_norm))

    def end(outer):
        late = Late(lambda p: outer(optrules.sparse_rows(sgd(learning_rate=1), {p[0]: [0, 0]})))
        return Run(late, np.zeros((3, 1)), [0], **path).step([[3], [0], [12]], [4])

    assert_close(end(copy), [[[-3 / 13], [0], [-12 / 13]], [-4 / 13]])
    assert_close(end(clip), end(copy))


MIXING_ROWS = {
    "its norm": lambda p, g, x, t: g * pt.linalg.norm(p),
    "our norm": lambda p, g, x, t: g * toolkit.norm(p).value,
    "its state": lambda p, g, x, t: g / (1 + (x + g**2).sum()),
    "a mean": lambda p, g, x, t: g / (g**2).mean(),
    "columns": lambda p, g, x, t: g - p.sum(axis=0),
    "an offset": lambda p, g, x, t: g / (g**2 + 1).sum(),
    "its length": lambda p, g, x, t: g / p.shape[0],
    "a product": lambda p, g, x, t: g @ (p.T @ p),
}
WITHIN_ROWS = {
    "each row": lambda p, g, x, t: g * pt.linalg.norm(p, axis=1, keepdims=True),
    "a row's mean": lambda p, g, x, t: g * p.mean(axis=1, keepdims=True) / p.shape[1],
    "the gradient's norm": lambda p, g, x, t: g / pt.linalg.norm(g) + g * (g * p).sum(),
    "a check": lambda p, g, x, t: pt.switch(toolkit.is_finite(g).all(), g, 0),
}


def on_rows(formula):
    return Late(lambda p: optrules.sparse_rows(from_formula(formula), {p[0]: [2, 0, 2]}))


@pytest.mark.parametrize("name", MIXING_ROWS)
def test_a_rule_that_needs_the_whole_table_is_refused(name):
    with pytest.raises(ValueError, match=r"^custom needs the whole of a"):
        Run(on_rows(MIXING_ROWS[name]), np.ones((4, 2)))


@pytest.mark.parametrize("name", WITHIN_ROWS)
def test_a_rule_that_does_not_gives_the_dense_numbers(name):
    table, g = normal(0, [(4, 2), (4, 2)])
    g[1::2] = 0
    dense = Run(from_formula(WITHIN_ROWS[name]), table).step(g)
    assert_close(Run(on_rows(WITHIN_ROWS[name]), table).step(g), dense)


def test_threads_that_build_rules_are_independent():
    barrier, seen = threading.Barrier(5), []

    @rule
    def waiting(p, g, state, t):
        barrier.wait(60), barrier.wait(60)
        return -0.1 * g

    def build():
        w = pytensor.shared(np.zeros(1))
        return waiting([np.ones(1)], [w])[w]

    with pytensor.config.change_flags(floatX="float32"), ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(build) for _ in range(4)]
        barrier.wait(60), seen.append(pt.vector().dtype), barrier.wait(60)
        ends = [x.result().eval(mode="FAST_COMPILE").item() for x in futures]
        assert (seen, pytensor.config.floatX, ends) == (["float32"], "float32", [-0.1] * 4)
    assert type(pytensor.config) is pytensor.configparser.PyTensorConfigParser


def test_a_wrapper_can_ask_for_the_gradient_that_the_rule_used(path):
    stack = optrules.cautious(optrules.accumulate(clip(sgd(learning_rate=1), 100), 2))
    run = Run(stack, [0, 0], **path)
    run.step([5, 1])
    assert_close(run.step([-1, 1]), [-2, -1])


def test_a_metric_for_each_tensor_is_shown_by_name():
    @wrapper
    def watch(inner, params, grads, state, t):
        for p, g in zip(params, grads, strict=True):
            state[p].declare(size=toolkit.Metric(np.array(0.0)))
            state[p].size = toolkit.norm(g).value
        return inner(grads)

    run = Run(watch(sgd), [0, 0], [0])
    run.step([3, 4], [-2])
    assert optrules.metrics(run.updates)["size"] == {"a": 5, "b": 2}


def test_a_rule_extends_another_without_typing_its_options():
    @rule(extends=adam)
    def scaled(p, g, state, t, *, beta1=0.5, gain: toolkit.Positive = 2, **options):
        return gain * adam.formula(p, g, state, t, beta1=beta1, **options)

    config = optrules.to_config(optrules.from_config("scaled(lr=0.1, amsgrad=true)"))
    assert config == optrules.to_config(adam(learning_rate=0.1, amsgrad=True, beta1=0.5)) | {
        "name": "scaled",
        "gain": 2,
    }
    assert_close(Run(scaled(learning_rate=0.1), 1).step(3), 0.8, 1e-7)
    with pytest.raises(ValueError, match=r"scaled's beta1 must be a number in \[0, 1\)"):
        scaled(beta1=1)


def test_a_joint_rule_can_try_the_loss_elsewhere():
    @rule(joint=True)
    def extragradient(params, grads, state, t, *, learning_rate=0.1, other: toolkit.Objective):
        ahead = [p - learning_rate * g for p, g in zip(params, grads, strict=True)]
        return [-learning_rate * g for g in other.grads_at(ahead)]

    w = pytensor.shared(1.0)
    assert_close(extragradient(w**2, w)[w].eval(mode="FAST_COMPILE"), 0.84)


@pytest.mark.parametrize(
    ("decorate", "message"),
    [
        (rule(jiont=True), "Did you mean 'joint'"),
        (rule(freezes=True), "A rule cannot declare freezes"),
        (rule(extends=adam), r"as \*\*options"),
        (rule(extends=clip(adam)), "needs a bare rule"),
    ],
)
def test_a_wrong_declaration_is_explained(decorate, message):
    with pytest.raises(TypeError, match=message):
        decorate(lambda p, g, state, t: g)
