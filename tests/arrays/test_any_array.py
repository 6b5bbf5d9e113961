"""`optrules.Optimizer` on the CPU. The contract tests run every rule through it."""

import copy
import pickle

import numpy as np
import pytensor
import pytest
import reference
import reference_wrappers
from harness import assert_close, assert_same_steps, normal, python
from hypothesis import given, settings
from hypothesis import strategies as st
from on_arrays import ArrayRun, shifted, sliced, transposed, whole

import optrules
from optrules import Optimizer, adam, clip, max_norm, nan_guard, sgd
from optrules.cpu import program

pytestmark = pytest.mark.fast
SGD = sgd(learning_rate=0.1)
LAYOUTS = st.lists(st.sampled_from([whole, shifted, sliced, transposed]), min_size=1, max_size=2)


@settings(max_examples=15)
@given(LAYOUTS, LAYOUTS, LAYOUTS)
def test_any_layouts_match_numpy(own, first, second):
    shapes = [(5, 3, 4), (300, 250)]
    gradients = [normal(seed, shapes) for seed in range(1, 5)]
    run = ArrayRun(clip(adam), *normal(0, shapes), layouts=own)
    for grads, layouts in zip(gradients, [first, second] * 2, strict=True):
        run.step(*grads, layouts=layouts)
    model = reference_wrappers.clip(reference.adam(), 1)
    wanted = reference.trajectory(model, normal(0, shapes), gradients)
    assert_same_steps(run.values, wanted, normal(0, shapes), 1e-9)


def test_what_lies_between_a_views_elements_is_kept(tmp_path):
    base = np.ones((4, 6))
    optimizer = Optimizer(max_norm(SGD, 10), base[::2, 1::3])
    optrules.save(tmp_path / "run", optimizer)
    optimizer.step(np.ones((2, 2)))
    assert np.sum(base == 0.9) == 4 == np.sum(base != 1)
    optrules.load(tmp_path / "run", optimizer)
    assert (base == 1).all()


def test_a_dense_layout_that_all_share_is_one_run_of_memory(monkeypatch):
    steps, compiled = [], program.compiled_kernel
    monkeypatch.setattr(program, "compiled_kernel", lambda *x: steps.extend(x[1]) or compiled(*x))
    ArrayRun(adam, np.ones((4, 5, 6)), layouts=[transposed]).step(np.ones((4, 5, 6)))
    assert set(steps) == {0, 1}


def test_a_missing_gradient_adds_nothing_to_a_norm_and_may_come_back():
    params = [np.zeros(2) for _ in range(8)]
    optimizer = Optimizer(clip(sgd(learning_rate=1)), params)
    optimizer.step([None] * 7 + [np.array([3.0, 4])])
    optimizer.step([None] * 8)
    optimizer.step([np.array([0.0, 2])] + [None] * 7)
    assert_close(params, [[0, -1], *[[0, 0]] * 6, [-0.6, -0.8]])
    assert optrules.metrics(optimizer)["step"] == 2


def test_plain_numbers_and_shared_variables():
    w, scalar = pytensor.shared(np.ones(2, "float32")), np.array(1.0)
    optimizer = Optimizer(SGD, [w])
    optimizer.step([[1, 2]])
    w.set_value(w.get_value() + 1)
    optimizer.step({w: np.ones(2, "float32")}, learning_rate=0.5)
    assert_close(w.get_value(), np.array([1.4, 1.3]), 1e-6)
    Optimizer(SGD, scalar).step([2 * scalar])
    assert_close(scalar, 0.8)


def test_averaged():
    p = np.ones((2, 3)).T
    optimizer = Optimizer(optrules.ema(SGD, 0.5), [p])
    optimizer.step([np.ones((3, 2))]), optimizer.step([np.ones((3, 2))])
    with optrules.averaged(optimizer):
        assert_close(p, 2.5 / 3)
    assert_close(p, 0.8)


def test_bad_input_is_named_and_changes_nothing():
    w, fixed = np.ones((2, 3)), np.broadcast_to(1.0, 3)
    for params, error in [
        ({"w": [1.0]}, "w is a list"),
        ({"w": np.ones(2, "int16")}, "w has dtype int16"),
        ({"w": np.ones(2, ">f8")}, "w has dtype >f8"),
        ({"w": fixed}, "w is read-only"),
        ({"w": np.ma.ones(2)}, "w has a mask"),
        ({"w": w, "v": w[1]}, "w shares memory with parameter v"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            Optimizer(SGD, params)
    optimizer = Optimizer(nan_guard(SGD, patience=0), {"w": w})
    optimizer.step([np.zeros((2, 3))])
    for g, error in [
        (w, "w shares memory with the gradient of w"),
        (np.ones((3, 2)), r"gradient of w has shape \(3, 2\)"),
        (np.ones((2, 3), "float32"), "gradient of w has dtype float32"),
        (np.ones((2, 3), "int64"), "gradient of w has dtype int64"),
        ("g", "gradient of w has dtype <U1"),
        (np.ones(49, "uint8")[1:].view("float64").reshape(2, 3), "multiples of 8"),
        (np.full((2, 3), np.nan), "patience"),
    ]:
        with pytest.raises((TypeError, ValueError, FloatingPointError), match=error):
            optimizer.step([g])
    assert (w == 1).all()


@pytest.mark.parametrize("kind", [np.ndarray, np.recarray])
def test_a_change_of_form_is_noticed_in_a_steady_run(kind):
    p, g = np.zeros((4, 4), "float32").view(kind), np.arange(16, dtype="float32").reshape(4, 4)
    optimizer = Optimizer(sgd(learning_rate=1), [p])
    for other in (g.T, g[::-1], g.astype("float16"), np.broadcast_to(g[0], (4, 4))):
        optimizer.step([g]), optimizer.step([g.copy()])
        p[...] = 0
        optimizer.step([other])
        assert (p == -other).all()
    swapped = g.view(g.dtype.newbyteorder())
    for bad in (g.reshape(2, 8), g[None], g[:2], g.view("int32"), swapped, np.ma.array(g)):
        optimizer.step([g]), optimizer.step([g.copy()])
        with pytest.raises((TypeError, ValueError), match="The gradient of"):
            optimizer.step([bad])
    p.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        optimizer.step([g])


def test_it_compiles_no_pytensor_function_and_imports_no_torch():
    script = """
import sys, numpy as np, pytensor, optrules
from pytensor.compile import Function
Function.__init__ = None
for rule in (optrules.adam, optrules.muon, optrules.soap, optrules.gradient_noise(optrules.sgd)):
    optrules.Optimizer(rule, w := np.ones((3, 3))).step(np.eye(3))
    assert (w != 1).any()
print("torch" in sys.modules)
"""
    assert python("-c", script) == "False\n"


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent(copied):
    optimizer = Optimizer(adam, w := np.zeros(3))
    optimizer.step([np.ones(3)])
    twin, other = copied((optimizer, w))
    before = optrules.state_dict(optimizer)
    twin.step([np.arange(3.0)])
    np.testing.assert_equal(optrules.state_dict(optimizer), before)
    optimizer.step([np.arange(3.0)])
    assert_close(w, other, 0)


def test_interleaved_views_are_not_compared_in_pairs(monkeypatch):
    compared, shares = [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *x, **k: compared.append(1) or shares(*x, **k))
    w = np.zeros((5, 300))
    Optimizer(SGD, list(w.T)).step(list(np.ones((300, 5))))
    assert (w == -0.1).all()
    assert len(compared) < 1000
    with pytest.raises(ValueError, match="shares memory"):
        Optimizer(SGD, [*w.T, w[2, :2]])


@given(
    st.permutations(range(0, 28, 4)), st.integers(1, 7), st.lists(st.integers(0, 30), min_size=7)
)
def test_a_gradient_that_moves_onto_any_parameter_is_refused(starts, count, places):
    memory = np.zeros(32)
    params, grads = ([memory[i : i + 2] for i in each[:count]] for each in (starts, places))
    optimizer = Optimizer(SGD, params)
    optimizer.step(list(np.zeros((count, 2))))
    if any(np.shares_memory(p, g) for p in params for g in grads):
        with pytest.raises(ValueError, match="shares memory with the gradient"):
            optimizer.step(grads)
    else:
        optimizer.step(grads)


def test_a_matrix_product_is_refused_with_its_remedy():
    @optrules.rule
    def squares(p, g, state, t):
        return -g @ g.mT

    @optrules.rule
    def nested(p, g, state, t):
        return optrules.toolkit.with_arrays(lambda xp, x: x @ x.mT, g)

    with pytest.raises(ValueError, match="with_arrays"):
        Optimizer(squares, np.ones((2, 2)))
    with pytest.raises(ValueError, match="top of a module"):
        Optimizer(nested, np.ones((2, 2)))
