"""The forms of a call, and the errors for bad ones."""

import copy
import inspect

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import Run, assert_close, python

import optrules
from optrules import adam, clip, max_norm, momentum, nan_guard, rmsprop, sgd
from optrules.schedules import cosine

pytestmark = pytest.mark.fast


def shared(name="w", dtype="float64"):
    return pytensor.shared(np.ones(2, dtype), name)


@pytest.mark.parametrize(
    "call",
    [
        lambda p, loss, g: sgd(loss, p, 0.1),
        lambda p, loss, g: sgd(loss, (p,), learning_rate=0.1),
        lambda p, loss, g: sgd(loss_or_grads=loss, params={"x": p}, learning_rate=0.1),
        lambda p, loss, g: sgd(learning_rate=5)(learning_rate=0.1)((g,), [p]),
        lambda p, loss, g: sgd({p: g}, [p], 0.1, loss=loss),
        lambda p, loss, g: sgd([pytensor.shared(np.array([3.0, 4]))], [p], 0.1),
        lambda p, loss, g: sgd([pt.constant([3, 4])], [p], 0.1),
        lambda p, loss, g: sgd([g.astype("float32")], [p], 0.1),
        lambda p, loss, g: sgd([pt.specify_shape(g, 2)], [p], 0.1),
        lambda p, loss, g: clip(nan_guard(sgd), 10)(loss, [p], 0.1),
        lambda p, loss, g: clip(nan_guard(sgd), max_norm=10)(learning_rate=0.1)(loss, [p]),
    ],
)
def test_call_forms(call):
    p = shared()
    loss = 3 * p[0] + 4 * p[1]
    pytensor.function([], [], updates=call(p, loss, pytensor.grad(loss, p)), mode="FAST_COMPILE")()
    assert_close(p.get_value(), [0.7, 0.6])


P, Q = shared(), shared("unused")
LOSS = P.sum()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: adam(0.01), "learning_rate=0.01"),
        (lambda: adam(LOSS), "no params"),
        (lambda: adam(params=[P]), "no loss_or_grads"),
        (lambda: adam(2 * P, [P]), "must be a scalar"),
        (lambda: adam([P], [P], loss=P), "must be a scalar"),
        (lambda: adam(LOSS, [P], loss=LOSS), "given twice"),
        (lambda: adam(LOSS, []), "params is empty"),
        (lambda: adam(LOSS, [P, P]), "repeated"),
        (lambda: adam(LOSS, [pt.vector("x")]), "x is a TensorVariable, not a shared"),
        (lambda: adam(LOSS, np.ones(2)), "not a shared"),
        (lambda: adam(LOSS, [shared(dtype="int64")]), "float32 or float64"),
        (lambda: adam(LOSS, [shared(dtype="float16")]), "float32 or float64"),
        (lambda: adam(LOSS, [P, Q]), "unused is disconnected"),
        (lambda: adam([P], [P, Q]), "1 gradients for 2 parameters"),
        (lambda: adam({P: P}, [P, Q]), "no gradient for parameter unused"),
        (lambda: adam([None], [P]), "gradient of w must be"),
        (lambda: adam([pt.scalar()], [P]), "not broadcast"),
        (lambda: adam([pt.tensor(shape=(1,))], [P]), "not broadcast"),
        (lambda: adam([pytensor.shared(np.ones(1))], [P]), "not broadcast"),
        (lambda: adam(LOSS, [P], 0.1, 0.9), "other options by name"),
        (lambda: adam(LOSS, [P], 0.1, learning_rate=0.1), "third argument or by name"),
        (lambda: adam(LOSS, [P], fused="no"), "fused must be True or False"),
        (lambda: adam(fused=False), "in the call that gives"),
        (lambda: adam(beta1=1), r"beta1 must be a number in \[0, 1\), not 1"),
        (lambda: adam(learning_rate=np.inf), "finite"),
        (lambda: adam(learning_rate=10**400), "finite"),
        (lambda: adam(learning_rate=pytensor.shared(-1.0)), "not -1"),
        (lambda: adam(learning_rate=cosine(0.1, 10, end=-1)), "schedule for adam's learning_rate"),
        (lambda: adam(LOSS, [P], cosine), "cosine needs a value for steps"),
        (lambda: adam(LOSS, [P], lambda k: 0.1 if k < 5 else 0.01), "pt.switch"),
        (lambda: adam(LOSS, [P], lambda k: 0.0 if k == 0 else 0.1), "pt.switch"),
        (lambda: adam(learning_rate=lambda k: -(0.99**k)), "not -1"),
        (lambda: adam(LOSS, [P], lambda k: P), "real scalar"),
        (lambda: adam(lr=0.1), "Did you mean 'learning_rate'"),
        (lambda: adam(amsgrad="false"), "True or False"),
        (lambda: adam(bias_correction="moment"), "Did you mean 'moments'"),
        (lambda: clip(adam)(LOSS, [P], max_norm=2), r"clip\(rule, max_norm="),
        (lambda: clip(LOSS, [P]), r"clip\(adam\)\(loss, params\)"),
        (lambda: clip(nan_guard), "is a wrapper"),
        (lambda: clip(adam, 1, 2), "by position"),
        (lambda: clip(adam, 1, max_norm=2), "given twice"),
        (lambda: max_norm(adam), "needs a value for limit"),
        (lambda: nan_guard(adam, patience=1.5), "whole number"),
        (lambda: momentum(adam, only=3), "glob"),
        (lambda: optrules.set_num_threads(0), "at least 1"),
        (lambda: optrules.set_num_threads(1.5), "whole number"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_rule_prints_as_the_expression_that_builds_it():
    rule = clip(nan_guard(rmsprop(learning_rate=cosine(0.1, 50)), "zero"), np.inf)
    text = "rmsprop(learning_rate=cosine(peak=0.1, steps=50))"
    text = f"clip(nan_guard({text}, on_bad='zero'), max_norm=1e999)"
    assert repr(rule) == text
    assert optrules.from_config(text) == rule == copy.deepcopy(rule)
    assert repr(adam(beta1=0.9)) == "adam"
    assert adam() == adam == adam(learning_rate=np.float64(1e-3))
    assert clip(adam) != clip(sgd)
    assert clip(dict)(learning_rate=0.1) == clip(dict)(learning_rate=0.1) != clip(dict)


def test_a_wrapped_rule_shows_the_options_that_a_call_takes():
    shown = inspect.signature(clip(sgd(learning_rate=0.5))).parameters
    assert list(shown)[:4] == ["loss_or_grads", "params", "learning_rate", "momentum"]
    assert shown["learning_rate"].default == 0.5


def test_a_shared_rate_changes_without_a_recompile():
    rate = pytensor.shared(np.float32(0.5))
    run = Run(sgd(learning_rate=rate), 1)
    run.step(1)
    rate.set_value(0.25)
    assert run.step(1) == 0.25


@pytest.mark.parametrize("fused", [True, False])
def test_a_negative_power_of_an_integer_is_not_zero(fused):
    run = Run(sgd(learning_rate=lambda k: 10 ** -(1 + k // 2)), 0, fused=fused)
    assert_close([run.step(1) for _ in range(4)], [-0.1, -0.2, -0.21, -0.22])


def test_a_rate_can_be_an_input():
    p, rate = shared(), pt.dscalar()
    pytensor.function([rate], [], updates=sgd(p.sum(), p, rate), mode="FAST_COMPILE")(0.25)
    assert_close(p.get_value(), 0.75)


def test_cosine_gives_numbers_and_expressions():
    schedule, k = cosine(1, 4, end=0.2), pt.lscalar()
    wanted = [1, 0.2 + 0.4 * (1 + 0.5**0.5), 0.6, 0.2 + 0.4 * (1 - 0.5**0.5), 0.2, 0.2]
    assert all(type(schedule(i)) is float for i in range(6))
    assert_close([schedule(i) for i in range(6)], wanted)
    assert_close([schedule(k).eval({k: i}, mode="FAST_COMPILE") for i in range(6)], wanted)


@pytest.mark.parametrize(
    "imports",
    [
        "import optrules.adam; from optrules import adam",
        "from optrules import adam; import optrules.adam",
    ],
)
def test_a_module_never_hides_its_rule(imports):
    check = "from optrules.adam import adam as a; print(a is adam is optrules.adam, callable(a))"
    assert python("-c", f"{imports}; {check}").split() == ["True", "True"]
