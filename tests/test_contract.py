"""What holds for every registered rule and wrapper. A new one joins by being registered."""

import inspect
import json
import pickle
import pydoc
from collections import OrderedDict
from copy import deepcopy

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from catalogue import (
    DEFINITIONS,
    HOLDS_CODE,
    NOT_ON_ARRAYS,
    PARTLY_FUSED,
    PUBLIC,
    REEVALUATING,
    VARIED,
    build,
    example,
    sample,
)
from harness import (
    IN_PLACE,
    NUMBA,
    QUICK,
    SHAPES,
    TORCH,
    C,
    Late,
    Run,
    assert_close,
    assert_same_steps,
    finish,
    fused_steps,
    mixed,
    needs_jax,
    normal,
    slow_unless,
)
from on_arrays import ArrayRun, sliced, transposed, whole

import optrules

pytestmark = pytest.mark.oldest
NOT_IN_TORCH = ["gradient_noise", "low_precision", "sparse_rows", "soap"]
ON_BOTH_STACKS = [*VARIED, "lbfgs", "sparse_rows"]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            x, id=x.name, marks=() if x.name in ON_BOTH_STACKS else pytest.mark.slow_on_oldest
        )
        for x in DEFINITIONS
    ],
)
def definition(request):
    """Its scope makes each rule's tests run together."""
    return request.param


def in_ci_for(*names):
    """Leaves the other rules to `scripts/test all`."""
    cases = [slow_unless(x.name in names, x, id=x.name) for x in DEFINITIONS]
    return pytest.mark.parametrize("definition", cases, indirect=True, scope="module")


@pytest.fixture
def rule(definition):
    return build(definition)


@pytest.fixture(scope="module")
def restarted(definition):
    """Gives a run of the rule, put back at its start. The rule's tests share each compiled one."""
    runs = {}

    def run_at_its_start(make=mixed, fused=True, floatX="float64"):
        key = (make, fused, floatX)
        if key not in runs:
            with pytensor.config.change_flags(floatX=floatX):
                run = Run(build(definition), *make(0), fused=fused)
            runs[key] = run, {x: deepcopy(x.get_value()) for x in run.function.get_shared()}
        run, start = runs[key]
        for variable, value in start.items():
            variable.set_value(deepcopy(value))
        return run

    return run_at_its_start


def doubles(seed):
    return normal(seed, SHAPES[:2])


def two_mixed(seed):
    return mixed(seed)[:2]


def numeric_options(definition):
    return [name for name, kind in definition.kinds.items() if kind.numeric]


@pytest.mark.fast
def test_is_exported_and_documented(definition):
    public = PUBLIC[definition.name]
    assert (definition.name in optrules.names()) == (definition.role == "rule")
    page = pydoc.plain(pydoc.render_doc(public))
    assert public.__doc__.splitlines()[0] in page
    shown = inspect.signature(public).parameters
    for name, default in definition.defaults.items():
        assert shown[name].default == default
        assert f"{name}={shown[name].default!r}" in page or definition.role == "partition"


@in_ci_for(*(x.name for x in DEFINITIONS))  # So that the oldest stack builds every rule's graph.
@pytest.mark.fast
def test_updates_start_with_the_parameters_and_state_has_unique_names(definition, rule):
    for fused in (True, False):
        params = list(map(pytensor.shared, mixed(0), ["w", "w", None, "b", None, None]))
        updates = Late.resolve(rule, params)(params, params, loss=params[2], fused=fused)
        assert type(updates) is OrderedDict
        trained = [p for p in params if definition.name != "freeze" or p.name != "b"]
        assert list(updates)[: len(trained)] == trained
        names = [x.name for x in list(updates)[len(trained) :]]
        assert all(names)
        assert len(set(names)) == len(names)


@pytest.mark.parametrize("floatX", [pytest.param("float32", marks=pytest.mark.fast), "float64"])
def test_fused_equals_plain_and_keeps_dtypes(definition, restarted, floatX):
    fused, plain = (restarted(fused=x, floatX=floatX) for x in (True, False))
    assert len(fused_steps(fused.function)) == 1 or definition.name in PARTLY_FUSED + REEVALUATING
    assert not fused_steps(plain.function)
    for a, b, start in zip(finish(fused), finish(plain), mixed(0), strict=True):
        assert a.dtype == b.dtype == start.dtype
        assert_same_steps([a], [b], [start])
        frozen = definition.name == "freeze" and start.shape == SHAPES[1]
        assert np.array_equal(a, start) == (start.size == 0 or frozen)
    for variable, value in plain.updates.items():
        assert value.dtype == variable.dtype
        for p in plain.params:
            if (
                variable.name.endswith(f"[{p.name}]")
                and variable.ndim
                and "float" in variable.dtype
            ):
                assert variable.dtype == p.dtype


def test_floatx_does_not_change_float64_results(restarted):
    results = []
    for floatX in ("float32", "float64"):
        with pytensor.config.change_flags(floatX=floatX):
            results.append(finish(restarted(doubles, floatX=floatX), doubles))
    assert_close(*results, 0)


def assert_mode_agrees(definition, rule, restarted, mode):
    if mode == "PYTORCH" and (definition.searches or definition.name in NOT_IN_TORCH):
        pytest.skip("PyTorch mode lacks the Ops")
    if (mode, definition.name) == ("JAX", "gradient_noise"):
        # JAX draws other noise. Read it off plain steps, and add it to the gradients by hand.
        zeros = [0 * x for x in mixed(0)]
        drawing = Run(
            optrules.gradient_noise(optrules.sgd(learning_rate=1), seed=0), *zeros, mode=mode
        )

        def noisy(seed):
            for p, zero in zip(drawing.params, zeros, strict=True):
                p.set_value(zero)
            return [-x for x in drawing.step(*mixed(seed))]

        wanted = finish(Run(optrules.adam, *mixed(0)), noisy)
        return assert_same_steps(finish(Run(rule, *mixed(0), mode=mode)), wanted, mixed(0))
    # Numba compiles each tensor's part anew, so two must do. A test below has every shape.
    make = two_mixed if definition.searches or mode == "FAST_RUN" else mixed
    wanted = finish(restarted(make), make)
    assert_same_steps(finish(restarted(make).in_mode(mode), make), wanted, make(0))


@pytest.mark.parametrize(
    "mode",
    ["FAST_COMPILE", pytest.param("PYTORCH", marks=[*TORCH.marks, pytest.mark.slow_on_oldest])],
)
def test_modes_agree(definition, rule, restarted, mode):
    assert_mode_agrees(definition, rule, restarted, mode)


@in_ci_for(*ON_BOTH_STACKS)
@needs_jax
def test_jax_mode_agrees(definition, rule, restarted):
    assert_mode_agrees(definition, rule, restarted, "JAX")


@in_ci_for(*VARIED)
@pytest.mark.slow_on_oldest
def test_fast_run_agrees(definition, rule, restarted):
    assert_mode_agrees(definition, rule, restarted, "FAST_RUN")


@pytest.mark.parametrize("mode", [pytest.param(NUMBA, marks=pytest.mark.slow), C])
def test_both_compilers_run_a_stack(mode):
    """FAST_RUN is only one of them, and which depends on PyTensor's version."""
    rule = optrules.from_config("clip(nan_guard(gradient_noise(max_norm(adam, 1), seed=0)))")
    assert_same_steps(
        finish(Run(rule, *mixed(0), mode=mode)), finish(Run(rule, *mixed(0))), mixed(0)
    )


@in_ci_for(*ON_BOTH_STACKS)
@pytest.mark.slow_on_oldest
def test_lowers_a_loss(definition):
    w, b = params = sample()
    rates = dict.fromkeys(["adadelta", "adamdelta", "adasecant", "prodigy", "lars"], 1)
    rates |= dict.fromkeys(["lbfgs", "natural_gradient", "levenberg_marquardt"], 1)
    rates |= {"adagrad": 0.1, "project": 0.1, "momentum": 0.002}
    # The optimum meets every constraint, and tanh hardly moves it.
    best = np.eye(3, 4) * (0.1 if definition.name == "project" else 1)
    residuals = pt.concatenate(
        [((w - best) * np.arange(1.0, 5) ** 0.5).ravel(), 0.1 * (b - np.eye(4)[0])]
    )
    loss = ((w - best) ** 2 * np.arange(1.0, 5)).sum() + 0.01 * ((b - np.eye(4)[0]) ** 2).sum()
    options = {"residuals": residuals} if "residuals" in definition.kinds else {}
    rule = Late.resolve(build(definition, **options), params)
    updates = rule(loss, params, learning_rate=rates.get(definition.name, 0.01))
    step = pytensor.function([], [], updates=updates, mode="FAST_COMPILE")
    first = loss.eval(mode=QUICK)
    for _ in range(200 if definition.searches else 1500):
        step()
    assert loss.eval(mode=QUICK) < 0.05 * first


@pytest.mark.fast
def test_a_call_is_pure(definition, rule):
    p, q = params = sample()
    rule = Late.resolve(rule, params)
    grads, text, loss = [2 * p, q], repr(rule), q.sum()
    flags = (pytensor.config.floatX, pytensor.config.cast_policy)
    trained = {p} if definition.name == "freeze" else {p, q}
    first = rule(grads, params, learning_rate=0.5, loss=loss)
    assert set(first) & set(rule(grads, params, loss=loss)) == trained
    assert (params, len(grads), repr(rule)) == ([p, q], 2, text)
    assert flags == (pytensor.config.floatX, pytensor.config.cast_policy)
    assert (p.get_value() == 1).all()


@in_ci_for(*ON_BOTH_STACKS)
@pytest.mark.slow_on_oldest
def test_evaluating_an_update_moves_nothing(restarted):
    run = restarted()
    before, update = run.bits(), run.updates[run.params[0]]
    peek = pytensor.function(run.grads, update, mode=IN_PLACE, on_unused_input="ignore")
    seen = peek(*mixed(1))
    assert run.bits() == before
    assert_close(seen, run.step(*mixed(1), loss=0)[0], 1e-14)


@pytest.mark.parametrize("fused", [True, False])
def test_a_skipped_step_keeps_every_bit(definition, fused):
    start = mixed(0)
    start[0][0, 0] = -0.0
    run = Run(build(definition, optrules.nan_guard), *start, fused=fused)
    counters = ("nan_guard_2." if definition.name == "nan_guard" else "nan_guard.",)
    bad = mixed(9)
    bad[0][1, 2] = np.nan
    for _ in range(2):
        before = run.bits(leaving_out=counters)
        run.step(*bad)
        assert run.bits(leaving_out=counters) == before
        finish(run, steps=3)


@pytest.mark.fast
def test_state_can_be_copied_reset_and_restored(restarted):
    run = restarted()
    start = optrules.state_dict(run.updates)
    finish(run, steps=3)
    middle, ended = optrules.state_dict(run.function), finish(run)
    assert optrules.metrics(run.updates).keys() >= {"step", "learning_rate"}
    optrules.reset(run.updates)
    assert_close(run.values, ended, 0)
    for name, value in optrules.state_dict(run.updates).items():
        assert len(name) == 1 or value.tobytes() == start[name].tobytes()
    optrules.load_state_dict(run.function, middle)
    assert_close(finish(run), ended, 0)


@pytest.mark.slow_on_oldest
def test_zero_gradients_stay_finite(restarted):
    values = finish(restarted(), lambda seed: [0 * x for x in mixed(0)])
    assert all(np.isfinite(x).all() for x in values)


@in_ci_for(*ON_BOTH_STACKS)
@pytest.mark.slow_on_oldest
def test_every_numeric_option_can_be_shared_symbolic_or_scheduled(definition):
    numbers = {name: example(definition).options[name] for name in numeric_options(definition)}
    numbers = {
        name: {"beta3": 0.9}.get(name, 30.0) if x is None else float(x)
        for name, x in numbers.items()
    }
    if not numbers:
        pytest.skip("it has none")
    forms = [
        pytensor.shared,
        lambda x: pt.constant(np.float64(x)) * 1,
        lambda x: lambda k: x + 0 * k,
    ]
    wanted = finish(Run(build(definition, **numbers), *mixed(0)))
    for form in forms:
        rule = build(definition, **{name: form(x) for name, x in numbers.items()})
        assert_same_steps(finish(Run(rule, *mixed(0))), wanted, mixed(0), 1e-6)


@pytest.mark.parametrize("value", [-1, float("nan"), "fast", [0.1], True, pt.dvector()])
@pytest.mark.fast
def test_every_numeric_option_is_checked(definition, value):
    for name in numeric_options(definition):
        if isinstance(value, list) and definition.name == "box":  # Its bounds may be arrays.
            continue
        if value == -1 and (
            name in ("low", "high", "min_loss") or definition.name == "scale_gradient"
        ):
            continue
        with pytest.raises((ValueError, TypeError), match=name):
            example(definition, **{name: value})


@pytest.mark.fast
def test_an_unknown_option_suggests_the_nearest(definition):
    if not definition.kinds:
        pytest.skip("it has none")
    name = max(definition.kinds, key=len)
    hint = "unexpected keyword" if definition.role == "partition" else f"Did you mean '{name}'"
    with pytest.raises(TypeError, match=hint):
        example(definition, **{name[:-1]: 0.5})


@pytest.mark.fast
def test_is_a_value(definition):
    rule = example(definition)(learning_rate=0.125)
    assert rule != example(definition)
    public = PUBLIC[definition.name]
    assert pickle.loads(pickle.dumps(public)) == public
    if definition.name in HOLDS_CODE:
        with pytest.raises(TypeError, match="a config cannot hold"):
            optrules.to_config(rule)
        return
    copies = [
        pickle.loads(pickle.dumps(rule)),
        eval(repr(rule), dict(PUBLIC)),
        optrules.from_config(repr(rule)),
        optrules.from_config(
            json.loads(json.dumps(optrules.to_config(rule), allow_nan=False, sort_keys=True))
        ),
    ]
    assert all(copy == rule and hash(copy) == hash(rule) for copy in copies)


@pytest.mark.parametrize("fused", [True, False])
def test_a_wrong_shape_at_run_time_is_named_and_changes_nothing(definition, restarted, fused):
    # The loss may meet the wrong shape first, and PyTensor then refuses to broadcast it.
    in_the_loss = r"|broadcast" * definition.needs_objective
    run, (_, *others) = restarted(fused=fused), mixed(1)
    run.step(*mixed(1))
    before = run.bits()
    for wrong in (np.ones((1, 4)), np.ones((4, 3))):
        with pytest.raises(ValueError, match=r"gradient of a .* shape \(3, 4\)" + in_the_loss):
            run.step(wrong, *others)
        assert run.bits() == before
    run.params[0].set_value(np.ones((5, 4)))
    before = run.bits()
    with pytest.raises(ValueError, match=r"Parameter a .* shape \(3, 4\)" + in_the_loss):
        run.step(*mixed(1))
    assert run.bits() == before


@in_ci_for(*VARIED)
def test_jax_mode_agrees_when_it_calls_the_kernels(definition, restarted, native_jax):
    if definition.name == "gradient_noise" or definition.searches:
        pytest.skip("JAX draws other noise, and a search has little in its kernels")
    wanted, run = finish(restarted(two_mixed), two_mixed), restarted(two_mixed).in_mode("JAX")
    assert fused_steps(run.function)
    assert_same_steps(finish(run, two_mixed), wanted, two_mixed(0))


@pytest.mark.slow_on_oldest
def test_optimizer_agrees_in_any_layout_and_shares_checkpoints(
    definition, rule, restarted, tmp_path
):
    if definition.name in NOT_ON_ARRAYS:
        with pytest.raises(ValueError, match=r"cannot be printed|cannot work from"):
            ArrayRun(rule, *mixed(0))
        return
    # Rounding draws its noise by position in memory.
    layouts = [whole] if definition.name == "low_precision" else [transposed, sliced, whole]
    arrays, function = ArrayRun(rule, *mixed(0), layouts=layouts), restarted()
    assert_same_steps(finish(arrays), middle := finish(function), mixed(0))
    assert optrules.metrics(arrays.optimizer).keys() == optrules.metrics(function.updates).keys()
    optrules.save(tmp_path / "run", arrays.optimizer)
    wanted = finish(function)
    optrules.load(tmp_path / "run", function.updates)
    assert_same_steps(finish(function), wanted, middle)
    optrules.save(tmp_path / "run", function.updates)
    optrules.load(tmp_path / "run", arrays.optimizer)
    assert_same_steps(finish(arrays), finish(function), wanted)


@in_ci_for(*VARIED)
@pytest.mark.slow_on_oldest
def test_optimizer_keeps_every_bit_for_a_missing_or_bad_gradient(definition):
    if definition.name in NOT_ON_ARRAYS:
        pytest.skip("only a PyTensor function can run it")
    run = ArrayRun(build(definition, optrules.nan_guard), *mixed(0))
    finish(run, steps=4)  # So `accumulate` holds no sum that it must release.
    before = run.bits()
    run.optimizer.step([None, *mixed(4)[1:]], loss=1)
    for name, bits in run.bits().items():
        assert bits == before[name] or not (name == "a" or name.endswith("[a]"))
    assert run.bits() != before
    counters = ("nan_guard_2." if definition.name == "nan_guard" else "nan_guard.",)
    before, bad = run.bits(leaving_out=counters), mixed(9)
    bad[0][1, 2] = np.nan
    run.step(*bad)
    assert run.bits(leaving_out=counters) == before


@in_ci_for(*ON_BOTH_STACKS)
@pytest.mark.slow_on_oldest
def test_steps_stay_close_in_low_precision(definition, restarted):
    exact = finish(restarted(doubles), doubles)
    rounded = finish(Run(build(definition, optrules.low_precision), *doubles(0)), doubles)
    for a, b, x in zip(rounded, exact, doubles(0), strict=True):
        assert np.linalg.norm(a - b) <= 0.02 * np.linalg.norm(b - x)


def test_steps_stay_close_in_8_bits(definition):
    def large(seed):
        return normal(seed, [(3, 50), (50,)])

    narrow = build(definition, lambda rule: optrules.low_precision(rule, bits=8))
    if definition.name == "sparse_rows":
        with pytest.raises(ValueError, match="only some rows"):
            Run(narrow, *large(0))
        return
    exact, rounded = (finish(Run(x, *large(0)), large) for x in (build(definition), narrow))
    for a, b, x in zip(rounded, exact, large(0), strict=True):
        assert np.linalg.norm(a - b) <= 0.2 * np.linalg.norm(b - x)
