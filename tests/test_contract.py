"""What holds for every registered rule and wrapper. A new one joins by being registered."""

import inspect
import json
import pickle
import pydoc
from collections import OrderedDict

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from catalogue import DEFINITIONS, build
from harness import JAX, NUMBA, TORCH, Run, assert_close, fused_steps, normal

import optrules

SHAPES = [(3, 4), (5,), (), (0, 2), (1,), (2, 1, 3)]


@pytest.fixture(params=DEFINITIONS, ids=lambda definition: definition.name)
def definition(request):
    return request.param


@pytest.fixture
def rule(definition):
    return build(definition)


def mixed(seed):
    values = normal(seed, SHAPES)
    return [x.astype("float32") if i % 2 else x for i, x in enumerate(values)]


def finish(run, make=mixed, steps=5):
    for seed in range(1, steps + 1):
        run.step(*make(seed))
    return run.values


def numeric_options(definition):
    return [name for name, kind in definition.kinds.items() if kind.numeric]


def test_is_exported_and_documented(definition):
    public = getattr(optrules, definition.name)
    assert definition.name in optrules.__all__
    assert (definition.name in optrules.names()) == (definition.role == "rule")
    page = pydoc.plain(pydoc.render_doc(public))
    assert public.__doc__.splitlines()[0] in page
    shown = inspect.signature(public).parameters
    for name, default in definition.defaults.items():
        assert shown[name].default == default
        assert f"{name}={default!r}" in page


def test_updates_start_with_the_parameters_and_state_has_unique_names(rule):
    for fused in (True, False):
        run = Run(rule, *mixed(0), names=["w", "w", None, "v"], fused=fused)
        assert type(run.updates) is OrderedDict
        assert list(run.updates)[: len(SHAPES)] == run.params
        names = [x.name for x in list(run.updates)[len(SHAPES) :]]
        assert all(names)
        assert len(set(names)) == len(names)


@pytest.mark.parametrize("floatX", ["float32", "float64"])
def test_fused_equals_plain_and_keeps_dtypes(rule, floatX):
    with pytensor.config.change_flags(floatX=floatX):
        fused, plain = (Run(rule, *mixed(0), fused=x) for x in (True, False))
    assert len(fused_steps(fused.function)) == 1
    assert not fused_steps(plain.function)
    for a, b, start in zip(finish(fused), finish(plain), mixed(0), strict=True):
        assert a.dtype == b.dtype == start.dtype
        assert_close(a, b, 1e-4, 1e-6)
        assert start.size == 0 or not np.array_equal(a, start)
    for variable, value in plain.updates.items():
        assert value.dtype == variable.dtype
        for p in plain.params:
            assert not variable.name.endswith(f"[{p.name}]") or variable.dtype == p.dtype


def test_floatx_does_not_change_float64_results(rule):
    results = []
    for floatX in ("float32", "float64"):
        with pytensor.config.change_flags(floatX=floatX):
            results.append(finish(Run(rule, *normal(0, [7])), lambda seed: normal(seed, [7])))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("mode", [NUMBA, "FAST_RUN", JAX, TORCH])
def test_modes_agree(rule, mode):
    assert_close(finish(Run(rule, *mixed(0), mode=mode)), finish(Run(rule, *mixed(0))), 1e-4, 1e-6)


def test_lowers_a_loss(definition):
    rule = build(definition)
    rule = rule if definition.name in ("adadelta", "adasecant") else rule(learning_rate=0.002)
    w = pytensor.shared(np.full((2, 2), 0.9))
    loss = ((w - 0.5) ** 2 * np.array([1.0, 3.0])).sum()
    step = pytensor.function([], loss, updates=rule(loss, w), mode="FAST_COMPILE")
    losses = [step() for _ in range(1000)]
    assert losses[-1] < 0.05 * losses[0]


def test_a_call_is_pure(rule):
    p = pytensor.shared(np.ones((2, 2)))
    params, grads, text = [p], [2 * p], repr(rule)
    flags = (pytensor.config.floatX, pytensor.config.cast_policy)
    first, second = rule(grads, params, learning_rate=0.5), rule(grads, params)
    assert set(first) & set(second) == {p}
    assert (params, len(grads), repr(rule)) == ([p], 1, text)
    assert flags == (pytensor.config.floatX, pytensor.config.cast_policy)
    assert (p.get_value() == 1).all()


def test_evaluating_an_update_moves_nothing(rule):
    run = Run(rule, *normal(0, [(3, 4)]))
    before = run.bits()
    peek = pytensor.function(run.grads, run.updates[run.params[0]], mode="FAST_RUN")
    seen = peek(np.ones((3, 4)))
    assert run.bits() == before
    np.testing.assert_array_equal(seen, run.step(np.ones((3, 4))))


@pytest.mark.parametrize("fused", [True, False])
def test_a_skipped_step_keeps_every_bit(rule, fused):
    start = mixed(0)
    start[0][0, 0] = -0.0
    run = Run(optrules.nan_guard(rule), *start, fused=fused)
    counters = ("nan_guard_2." if "nan_guard" in repr(rule) else "nan_guard.",)
    bad = mixed(9)
    bad[1][2] = np.nan
    for _ in range(2):
        before = run.bits(leaving_out=counters)
        run.step(*bad)
        assert run.bits(leaving_out=counters) == before
        finish(run, steps=2)


def test_zero_gradients_stay_finite(rule):
    values = finish(Run(rule, *mixed(0)), lambda seed: [0 * x for x in mixed(0)])
    assert all(np.isfinite(x).all() for x in values)


def test_every_numeric_option_can_be_shared_symbolic_or_scheduled(definition):
    numbers = {name: build(definition)._options[name] for name in numeric_options(definition)}
    numbers = {name: 30.0 if x is None else float(x) for name, x in numbers.items()}
    forms = [
        pytensor.shared,
        lambda x: pt.constant(np.float64(x)) * 1,
        lambda x: lambda k: x + 0 * k,
    ]
    wanted = finish(Run(build(definition, **numbers), *mixed(0)))
    for form in forms:
        rule = build(definition, **{name: form(x) for name, x in numbers.items()})
        assert_close(finish(Run(rule, *mixed(0))), wanted, 1e-6)


@pytest.mark.parametrize("value", [-1, float("nan"), "fast", [0.1], True, pt.dvector()])
def test_every_numeric_option_is_checked(definition, value):
    for name in numeric_options(definition):
        with pytest.raises((ValueError, TypeError), match=name):
            build(definition, **{name: value})


def test_an_unknown_option_suggests_the_nearest(definition):
    name = max(definition.kinds, key=len)
    with pytest.raises(TypeError, match=f"Did you mean '{name}'"):
        build(definition, **{name[:-1]: 0.5})


def test_is_a_value(definition):
    rule = build(definition, **{numeric_options(definition)[0]: 0.125})
    copies = [
        pickle.loads(pickle.dumps(rule)),
        eval(repr(rule), vars(optrules)),
        optrules.from_config(repr(rule)),
        optrules.from_config(json.loads(json.dumps(optrules.to_config(rule), allow_nan=False))),
    ]
    assert all(copy == rule and hash(copy) == hash(rule) for copy in copies)
    assert rule != build(definition)
    public = getattr(optrules, definition.name)
    assert pickle.loads(pickle.dumps(public)) == public


@pytest.mark.parametrize("fused", [True, False])
def test_a_wrong_shape_at_run_time_is_named_and_changes_nothing(rule, fused):
    run = Run(rule, np.ones(3), np.ones((2, 3)), fused=fused)
    run.step(np.ones(3), np.ones((2, 3)))
    before = run.bits()
    for wrong in (np.ones((1, 3)), np.ones((3, 2))):
        with pytest.raises(ValueError, match=r"gradient of b .* shape \(2, 3\)"):
            run.step(np.ones(3), wrong)
        assert run.bits() == before
    run.params[1].set_value(np.ones((4, 3)))
    before = run.bits()
    with pytest.raises(ValueError, match=r"Parameter b .* shape \(2, 3\)"):
        run.step(np.ones(3), np.ones((4, 3)))
    assert run.bits() == before
