"""Wrappers, alone and in stacks, against a NumPy model of them."""

import numpy as np
import pytensor
import pytest
import reference
import reference_wrappers
from harness import PATHS, Late, Run, assert_close, loss_of, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from trajectories import BOTH, OPTIONS, final, grid

import optrules
from optrules import accumulate, adam, adamw, clip, freeze, nan_guard, partition, sgd, weight_decay

# These magnify rounding, or their models hold only for a bare rule.
ALONE = ["adasecant", "soap", "schedule_free_adamw", "lion", "rprop", "lars"]
SGD = sgd(learning_rate=0.1)
WRAPPERS = [
    *grid("clip", max_norm=[0.5, 100]),
    *grid("nan_guard", on_bad=["skip", "zero", "shrink"], max_norm=[None, 7.3]),
    *grid("momentum", beta=[0.5], nesterov=BOTH),
    *grid("max_norm", limit=[1.2], axis=[None, -1, (0, 1)]),
    *grid("accumulate", every=[1, 2, 3], average=["gradients", "steps"]),
    *grid("weight_decay", rate=[0.3], only=[None, "a"]),
    *grid("clip_each", max_norm=[1.1]),
    *grid("clip_each", max_norm=[1.1], axis=[-1], only=["a"]),
    *grid("clip_value", limit=[0.4]),
    *grid("clip_update", limit=[0.005]),
    *grid("clip_adaptive", ratio=[0.6]),
    *grid("normalize"),
    *grid("unit_norm", axis=[0, -1]),
    *grid("box", low=[-0.5], high=[0.7]),
    *grid("non_negative"),
    *grid("lower_triangular"),
    *grid("simplex", axis=[0, -1]),
    *grid("penalty", l1=[0.1], l2=[0.2]),
    *grid("scale_gradient", factor=[0.3], only=["a"]),
    *grid("scale_update", factor=[0.3]),
    *grid("variance_reduction", decay=[0.7]),
    *grid("swa", start=[2], every=[2]),
    *grid("ema", decay=[0.5]),
    *grid("lookahead", every=[1, 3], alpha=[0.4]),
    *grid("local_average", models=[1, 3], every=[None, 4]),
    *grid("plateau", patience=[1], window=[1, 2]),
    *grid("decorrelate", after=[3]),
]
SHAPES = [(4, 3), (7,), (), (2, 3, 2), (0, 2), (1, 1)]


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


def both_of(base, wrappers):
    """The rule and its model. `wrappers` has the innermost first."""
    rule, model = base
    for name, options in wrappers:
        rule = getattr(optrules, name)(rule, **options)
        model = getattr(reference_wrappers, name)(model, **options)
    return rule, model


def bare(name, options):
    return optrules.get(name, **options), getattr(reference, name)(**options)


def compare(rule, model, shapes, dtypes, spoiled=False, paths=BOTH):
    def draw(seed):
        return [x.astype(dtype) for x, dtype in zip(normal(seed, shapes), dtypes, strict=False)]

    gradients = [draw(seed) for seed in range(1, 14)]
    if spoiled:
        gradients[2][0].flat[:1], gradients[6][-1].flat[-1:] = np.nan, -np.inf
    wanted = reference.trajectory(model, draw(0), gradients, list(map(loss_of, gradients)))
    tolerance = 1e-3 if "float32" in dtypes else 1e-7
    for fused in paths:
        assert_close(
            final(rule, draw(0), gradients, fused=fused), wanted, tolerance, tolerance / 10
        )


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=str)
@pytest.mark.fast
def test_each_wrapper(wrapper):
    rule, model = both_of(bare("sgd", {"learning_rate": 0.1, "momentum": 0.5}), [wrapper])
    compare(rule, model, SHAPES, ["float64"] * 6, paths=[True])


@settings(max_examples=60)
@given(st.data())
def test_random_stacks_agree_fused_plain_and_in_numpy(data):
    # These magnify rounding, and so cannot be compared after other wrappers.
    steady = [x for x in WRAPPERS if x[0] not in ("variance_reduction", "decorrelate")]
    bases = st.sampled_from([x for x in OPTIONS if x[0] not in ALONE])

    def stack(base, most, choices):
        return both_of(base, data.draw(st.lists(st.sampled_from(choices), max_size=most)))

    base = bare(*data.draw(bases))
    if data.draw(st.booleans()):
        in_groups = [x for x in steady if not x[1].get("only") and x[1].get("average") != "steps"]
        steady = [x for x in steady if x[1].get("average") != "steps"]
        first, rest = stack(base, 2, in_groups), stack(bare(*data.draw(bases)), 1, in_groups)
        base = (
            partition({"b": first[0]}, rest[0]),
            reference_wrappers.partition({"b": first[1]}, rest[1]),
        )
    rule, model = stack(base, 2, steady)
    if frozen := data.draw(st.booleans()):
        rule = freeze(rule, only="c")
    if spoiled := data.draw(st.booleans()):
        rule, model = both_of((rule, model), [("nan_guard", {})])
    rule, model = stack((rule, model), 2, steady)
    shapes = [(4, 3), data.draw(st.sampled_from(SHAPES)), (5,)]
    model = reference_wrappers.without(model, "c") if frozen else model
    compare(rule, model, shapes, ["float64"] * 3, spoiled)


def test_a_guard_outside_keeps_a_bad_micro_batch_out_of_the_mean(path):
    run = Run(nan_guard(accumulate(SGD, 2)), 1, **path)
    assert_close([run.step(g) for g in (1, np.nan, 3, np.inf, 5, 7)], [1, 1, 0.8, 0.8, 0.8, 0.2])


def test_a_guard_inside_drops_the_whole_step_and_counts_only_steps(path):
    run = Run(accumulate(nan_guard(SGD, patience=1), 2), 1, **path)
    assert_close([run.step(g) for g in (np.nan, 1, np.nan)], [1, 1, 1])
    with pytest.raises(FloatingPointError, match="patience=1"):
        run.step(1)
    run = Run(accumulate(nan_guard(SGD), 2), 1, **path)
    assert_close([run.step(g) for g in (np.nan, 1, 1, 3)], [1, 1, 1, 0.8])


def test_accumulating_calls_move_no_schedule(path):
    every = optrules.schedules.piecewise([1], [2, 1])
    run = Run(accumulate(sgd(learning_rate=lambda k: 0.1 * 0.5**k), every), 1, **path)
    assert_close([run.step(1) for _ in range(4)], [1, 0.9, 0.85, 0.825])


def test_one_clip_spans_a_partition(path):
    rule = clip(partition({"a": SGD}, default=sgd(learning_rate=1)))
    assert_close(Run(rule, [1], [1], **path).step([3], [4]), [[0.94], [0.2]])


@pytest.mark.parametrize(
    "rule",
    [
        freeze(adamw, only="b"),
        freeze(weight_decay(adam, 0.01), exclude="a"),
        optrules.ema(clip(nan_guard(weight_decay(freeze(adam, only="b"), 0.01, only="*")))),
        weight_decay(partition({"b": freeze(sgd)}, adam), 0.01),
    ],
    ids=repr,
)
def test_a_frozen_parameter_gets_no_decay_and_no_state(path, rule):
    run = Run(rule, [1, 1], np.ones(1000), **path)
    assert_close(run.step([1, 1], np.full(1000, np.nan)), [1 - 1e-3 - 1e-5, 1], 1e-9)
    assert [p in run.updates for p in run.params] == [True, False]
    assert sum(np.size(x.get_value()) for x in list(run.updates)[1:]) < 20


def test_a_frozen_parameter_needs_no_gradient():
    a, b = pytensor.shared(1.0, "a"), pytensor.shared(1.0, "b")
    for grads in (a**2, [2 * a, None], {a: 2 * a}):
        assert_close(freeze(SGD, only="b")(grads, [a, b])[a].eval(mode="FAST_COMPILE"), 0.8)


def test_each_parameter_gets_the_first_rule_that_matches():
    def old_sgd(grads, params, learning_rate=0.4):
        return [(p, p - learning_rate * g) for p, g in zip(params, grads, strict=True)]

    def make(params):
        groups = {params[0]: SGD, ("a", "b"): sgd(learning_rate=0.2), lambda p: p.ndim: old_sgd}
        return nan_guard(partition(groups, default=adam(learning_rate=0.5)))

    assert_close(Run(Late(make), 1, 1, [1], 1).step(1, 1, [1], 1), [0.9, 0.8, 0.6, 0.5], 1e-7)
    run = Run(Late(make), 1, 1, [1], 1, learning_rate=0.25)
    assert_close(run.step(1, 1, [1], 1), [0.75] * 4, 1e-7)


def test_options_reach_the_groups_that_have_them():
    rule = clip(partition({"b": sgd}, adam))
    assert rule(beta1=0.5, learning_rate=1) == clip(
        partition({"b": sgd(learning_rate=1)}, adam(beta1=0.5, learning_rate=1))
    )
    assert partition({"a": sgd, "*": adam}) != partition({"*": adam, "a": sgd})
    with pytest.raises(TypeError, match="Did you mean 'beta1'"):
        rule(beta_1=0.5)


def no_rate(grads, params):
    return {p: p - g for p, g in zip(params, grads, strict=True)}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda w: clip(optrules.eve), "eve needs the loss"),
        (lambda w: optrules.plateau(adam), "plateau needs the loss"),
        (lambda w: weight_decay(no_rate, 0.1), "needs an optrules rule that has a learning_rate"),
        (lambda w: freeze(adam), "freezes every parameter"),
        (lambda w: freeze(adam, only="x"), "matches no parameter"),
        (lambda w: partition({"w": sgd}), "no rule for: b"),
        (lambda w: partition({"x": sgd}, adam), "matches no parameter"),
        (lambda w: partition({"*": sgd, "b": adam}), "put narrow selectors first"),
        (lambda w: partition({"w": clip}, adam), "must be a rule"),
        (lambda w: partition({}, adam), "is empty"),
        (lambda w: partition(adam), "must be a mapping from selectors to rules"),
        (lambda w: partition({"w": weight_decay(sgd, 1, only="b")}, sgd), "leaves it no parameter"),
        (lambda w: optrules.box(adam, 1, 0), "low must not be above"),
        (lambda w: optrules.lower_triangular(adam, only="b"), "chooses b, which has 1 axes"),
        (lambda w: optrules.clip_each(adam, 1, axis=1), "does not fit parameter b"),
        (lambda w: optrules.project(adam, lambda x: x[:1]), "project's value for w has shape"),
        (lambda w: optrules.project(adam, 3), "must be a function"),
        (lambda w: accumulate(adam, 0), "1 or more"),
        (lambda w: optrules.local_average(adam, 0), "1 or more"),
        (lambda w: optrules.sparse_rows(accumulate(adam, 2), {w: [0]}), "Keep it from the table"),
        (lambda w: optrules.sparse_rows(optrules.ema(adam), {w: [0]}), "Keep it from the table"),
        (
            lambda w: optrules.sparse_rows(optrules.max_norm(adam, 1), {w: [0]}),
            "Keep it from the table",
        ),
        (lambda w: accumulate(clip(optrules.sparse_rows(adam, {w: [0]})), 2), "last call's rows"),
        (lambda w: optrules.sparse_rows(no_rate, {w: [0]}), "needs an optrules rule for w"),
        (lambda w: optrules.sparse_rows(adam, {w: [0.5]}), "must be integers"),
        (lambda w: optrules.sparse_rows(adam, {"w": [0]}), "has the key 'w'"),
        (lambda w: optrules.sparse_rows(adam, {w.clone(): [0]}), "not one of the parameters"),
        (lambda w: optrules.mean_normalize(adam, [(np.ones((1, 2)), w, w)]), "does not fit"),
        (lambda w: optrules.mean_normalize(adam, [(w,)]), r"must be \(x, W, b\)"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(make, reason):
    w, b = pytensor.shared(np.ones((2, 3)), "w"), pytensor.shared(np.ones(3), "b")
    with pytest.raises((TypeError, ValueError), match=reason):
        make(w)([w, b], [w, b])
