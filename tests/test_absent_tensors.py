"""A tensor counts its own steps, whatever the others do."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from catalogue import DEFINITIONS, NOT_ON_ARRAYS, build
from harness import Run, assert_close, assert_same_steps, normal
from on_arrays import ArrayRun

import optrules
from optrules import Optimizer, accumulate, adam, freeze, sgd

# What these do to one tensor depends on the others: through a norm, a cycle or the model's loss.
JOINT = [x.name for x in DEFINITIONS if x.joint]
JOINT += ["clip", "normalize", "accumulate", "plateau", "eve", "mean_normalize"]
ALONE = [x for x in DEFINITIONS if x.name not in JOINT + NOT_ON_ARRAYS]


@pytest.mark.parametrize("definition", ALONE, ids=lambda x: x.name)
def test_a_tensor_that_misses_steps_goes_where_it_would_alone(definition):
    shapes = [(3, 4), (4,)]
    among, alone = (ArrayRun(build(definition), *normal(0, shapes)) for _ in range(2))
    for seed, is_present in enumerate([0, 0, 1, 0, 1, 1, 0, 0, 0, 1, 1, 0, 1, 1, 0], 1):
        g, other = normal(seed, shapes)
        among.optimizer.step([g if is_present else None, other], loss=1)
        if is_present:
            alone.optimizer.step([g, None], loss=1)
    found, wanted = (optrules.state_dict(x.optimizer) for x in (among, alone))
    assert not np.array_equal(found["a"], normal(0, shapes)[0])
    for name in (x for x in found if x == "a" or x.endswith("[a]")):
        assert_close(found[name], wanted[name], 1e-12)


@pytest.mark.parametrize("text", ["adam", "nadam", "clip_each(ema(radam), 2)"])
def test_many_tensors_each_keep_their_own_count(text):
    """Their scalars are then computed in one loop."""
    rule, shapes, rng = optrules.from_config(text), [(5,)] * 20, np.random.default_rng(0)
    params, presence = normal(0, shapes), rng.random((12, 20)) < 0.6
    optimizer = Optimizer(rule, params)
    for seed, row in enumerate(presence, 1):
        optimizer.step([g if x else None for g, x in zip(normal(seed, shapes), row, strict=True)])
    for i in (0, 7, 19):
        run = Run(rule, normal(0, shapes)[i])
        for seed in np.flatnonzero(presence[:, i]) + 1:
            run.step(normal(seed, shapes)[i])
        assert_same_steps([params[i]], run.values, [normal(0, shapes)[i]], 1e-10)


def test_a_schedule_keeps_the_models_count():
    a, b = params = [np.zeros(1), np.zeros(1)]
    optimizer = Optimizer(sgd(learning_rate=lambda k: 10.0**k), params)
    optimizer.step([[1], None]), optimizer.step([[1], [1]])
    assert_close([a, b], [[-11], [-10]])


def test_accumulate_releases_a_sum_whose_tensor_is_absent_when_the_cycle_closes():
    w, b = params = [np.zeros(1), np.zeros(1)]
    optimizer = Optimizer(accumulate(sgd(learning_rate=1), 2), params)
    for call in range(10):
        optimizer.step([[1], None if call % 2 else [1]])
    assert_close([w, b], [[-5], [-2.5]])


def test_prodigy_sets_a_late_tensor_up_at_its_own_first_step():
    estimates = []
    for first in (None, np.zeros(4)):
        a, b = params = [np.full(4, 3.0), np.full(4, 3.0)]
        optimizer = Optimizer(optrules.prodigy, params)
        optimizer.step([a - 1, first])
        for _ in range(12):
            optimizer.step([a - 1, b - 1])
        estimates.append(optrules.state_dict(optimizer)["prodigy.d"])
    assert 0.5 < estimates[0] / estimates[1] < 2


@pytest.mark.parametrize("make", [Run, ArrayRun])
def test_a_new_head_starts_its_own_count(make, tmp_path):
    old, new = make(adam, [0.0]), make(adam, [0.0], [0.0])
    for _ in range(500):
        old.step([1])
    optrules.save(tmp_path / "run", getattr(old, "updates", None) or old.optimizer)
    optrules.load(tmp_path / "run", getattr(new, "updates", None) or new.optimizer, strict=False)
    for _ in range(20):
        new.step([1], [1])
    assert_close(new.values, [[-0.52], [-0.02]], 1e-6)


def test_a_tensor_that_is_released_starts_its_own_count():
    frozen, free = Run(freeze(adam, only="b"), [0.0], [0.0]), Run(adam, [0.0], [0.0])
    for _ in range(500):
        frozen.step([1], [1])
    optrules.load_state_dict(free.function, optrules.state_dict(frozen.function), strict=False)
    for _ in range(20):
        free.step([1], [1])
    assert_close(free.values, [[-0.52], [-0.02]], 1e-6)
    assert optrules.metrics(free.function)["step"] == 520


@pytest.mark.parametrize("fused", [True, False])
def test_a_step_number_compares_by_value(fused):
    @optrules.rule
    def at_first(p, g, state, t, *, learning_rate=1.0):
        return -learning_rate * pt.switch(t == 1, 10 * g, g)

    run = Run(at_first(learning_rate=lambda k: pt.switch(k % 2 != 0, 0, 1)), [0.0], fused=fused)
    assert [run.step([1])[0] for _ in range(3)] == [-10, -10, -11]


def test_state_of_the_model_cannot_come_from_one_tensor_of_many():
    @optrules.rule
    def last_counts(p, g, state, t):
        state["model"].total = g.sum()
        return -g

    params = [pytensor.shared(np.ones(2)) for _ in range(2)]
    with pytest.raises(ValueError, match="joint=True"):
        last_counts(params, params)


def test_a_group_that_is_released_joins_the_schedule():
    each = sgd(learning_rate=optrules.schedules.linear(1, 0, 10))
    rule = optrules.partition({"a": each}, each)
    frozen, free = Run(freeze(rule, only="b"), [0.0], [0.0]), Run(rule, [0.0], [0.0])
    for _ in range(9):
        frozen.step([1], [1])
    optrules.load_state_dict(free.function, optrules.state_dict(frozen.function), strict=False)
    assert_close(free.step([1], [1])[1], -0.1)
