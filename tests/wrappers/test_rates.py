"""Rates and figures for each parameter."""

import numpy as np
import pytest
from harness import Run, assert_close, fused_steps, normal

import optrules
from optrules import adam, adamw, from_config, partition, scale_rate, sgd, weight_decay
from optrules.plan.stages import plan
from optrules.schedules import linear

pytestmark = pytest.mark.fast


def test_it_equals_groups_with_scaled_schedules():
    def by_groups(make):
        rules = {x: make(linear(0.1 * k, 0, 9)) for x, k in zip("abc", (0.5, 0, 1), strict=True)}
        return partition(rules)

    factors, schedule = {"a": 0.5, "[ab]": 0}, linear(0.1, 0, 9)
    decayed = by_groups(lambda rate: adamw(learning_rate=rate, weight_decay=0.3))
    for rule in [
        scale_rate(weight_decay(adam(learning_rate=schedule), 0.3), factors),
        weight_decay(scale_rate(adam(learning_rate=schedule), factors), 0.3),
        scale_rate(
            adamw(learning_rate=schedule, weight_decay=0.3),
            lambda p: factors.get(p.name, p.name == "c") * 1.0,
        ),
    ]:
        ours, theirs = (Run(x, *normal(0, [3, 3, 3])) for x in (rule, decayed))
        for seed in range(1, 5):
            assert_close(ours.step(*normal(seed, [3, 3, 3])), theirs.step(*normal(seed, [3, 3, 3])))
        assert_close(optrules.metrics(ours.updates)["learning_rate"], schedule(4))


def test_48_layers_share_one_kernel():
    names = [f"layer{i}.w" for i in range(48)]
    rule = scale_rate(sgd(learning_rate=1), {f"layer{i}.*": 0.9**i for i in range(48)})
    run = Run(rule, *np.zeros((48, 5)), names=names)
    assert_close(np.array(run.step(*np.ones((48, 5))))[:, 0], -(0.9 ** np.arange(48)))
    (op,) = fused_steps(run.function)
    assert len({loop.kernel for loop in plan(op.flow).stages[-1] if loop.shape == (5,)}) == 1


def test_factors_are_checked_and_go_through_configs():
    @optrules.rule(joint=True)
    def together(params, grads, state, t, *, learning_rate=1.0):
        return [-learning_rate * g for g in grads]

    rule = from_config({"name": "scale_rate", "rule": "adam", "factors": {"a*": "1e-1"}})
    assert rule == scale_rate(adam, {"a*": 0.1}) == from_config(repr(rule))
    for made, message in [
        (lambda: scale_rate(adam, {"a": -1}), "0 or more"),
        (lambda: scale_rate(adam, {"z": 1}), "matches no parameter"),
        (lambda: scale_rate(adam, lambda p: "fast"), "factors for a"),
        (lambda: scale_rate(together, {"a": 2}), "one learning rate for all"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Run(made(), 1, 1)


def test_norms_are_shown_by_name_from_the_last_step_taken():
    run = Run(optrules.track_norms(optrules.nan_guard(sgd(learning_rate=0.5))), [0, 0], 0)
    run.step([3, 4], -2), run.step([np.nan, 1], 1)
    seen = optrules.metrics(run.updates)
    assert (seen["grad_norms"], seen["step_norms"]) == ({"a": 5, "b": 2}, {"a": 2.5, "b": 1})
