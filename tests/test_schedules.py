"""Every schedule: as numbers, in a step, and in configs."""

import json
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import PATHS, Run, assert_close

import optrules
from optrules import from_config, schedules, sgd, to_config

pytestmark = pytest.mark.fast
HALF = 0.5**0.5
# Each with its values at k = 0, 1, 2 and so on, worked out from its formula.
TABLE = {
    "constant(3)": [3, 3, 3],
    "linear(1, 3, 4)": [1, 1.5, 2, 2.5, 3, 3],
    "polynomial(5, 1, 2)": [5, 2, 1, 1],
    "polynomial(1, 0, 2, power=0.5)": [1, HALF, 0, 0],
    "exponential(8, 0.25, 2)": [8, 4, 2, 1],
    "exponential(1, 4, 2)": [1, 2, 4, 8],
    "step(8, 0.5, 2)": [8, 8, 4, 4, 2],
    "inverse(1, 1, 2)": [1, 1 / 4, 1 / 9],
    "episodic(6, 2)": [6, 6, 3, 3, 2],
    "piecewise([1, 3, 3], [5, 7, 9, linear(0, 8, 4)])": [5, 7, 7, 6, 8, 8],
    "cosine(2, 4)": [2, 1 + HALF, 1, 1 - HALF, 0, 0],
    "warmup(linear(4, 2, 2), 2)": [0, 2, 4, 3, 2, 2],
    "warmup(3, 0)": [3, 3],
    "one_cycle(10, 4, 0.5, 5, 2)": [2, 6, 10, 5.5, 1, 1],
    "one_cycle(10, 2, 0.1, 5, 2)": [10, 5.5, 1, 1],
    "one_cycle(10, 2, 1, 5, 2)": [2, 6, 10, 1, 1],
    "restarts(linear(4, 0, 2), 2, factor=0.5)": [4, 2, 2, 1, 1, 0.5],
    "restarts(linear(4, 0, 1), 1, growth=2)": [4, 4, 2, 4, 3, 2, 1, 4],
    "join([linear(0, 2, 2), 5, linear(4, 0, 2)], [2, 3])": [0, 1, 5, 4, 2, 0, 0],
}


def built(text):
    return eval(text, vars(schedules))


def test_all_are_in_the_table():
    assert {text.split("(")[0] for text in TABLE} == set(schedules.__all__)


@pytest.mark.parametrize("text", TABLE)
def test_numbers_and_configs(text):
    schedule = built(text)
    values = [schedule(k) for k in range(len(TABLE[text]))]
    assert {type(x) for x in values} == {float}
    assert_close(values, TABLE[text], 1e-12, 1e-15)
    rule = optrules.clip(sgd(learning_rate=schedule), schedule)
    assert from_config(f"clip(sgd(lr={text}), {text})") == rule == from_config(repr(rule))
    assert from_config(json.loads(json.dumps(to_config(rule)))) == rule
    assert pickle.loads(pickle.dumps(rule)) == rule
    assert "__global__" in optrules.gpu.source(rule)


@pytest.mark.parametrize("path", PATHS)
def test_in_a_step(path):
    groups = {f"p{i}": sgd(learning_rate=built(text)) for i, text in enumerate(TABLE)}
    run = Run(optrules.partition(groups), *[[0]] * len(TABLE), names=list(groups), **path)
    rates = -np.diff(
        [np.ravel(run.values)] + [np.ravel(run.step(*[[1]] * len(TABLE))) for _ in range(8)], axis=0
    )
    for column, wanted in zip(rates.T, TABLE.values(), strict=True):
        assert_close(column[: len(wanted)], np.array(wanted), 1e-12, 1e-13)


def test_against_optax():
    optax = pytest.importorskip("optax")
    cycles = [
        {"init_value": 0, "peak_value": 2, "warmup_steps": 0, "decay_steps": n}
        for n in (10, 30, 90)
    ]
    for text, peer in {
        "polynomial(3, 1, 70, 2.5)": optax.polynomial_schedule(3, 1, 2.5, 70),
        "exponential(3, 0.5, 20)": optax.exponential_decay(3, 20, 0.5),
        "warmup(cosine(2, 80, 0.5), 10)": optax.warmup_cosine_decay_schedule(0, 2, 10, 90, 0.5),
        "one_cycle(2, 75)": optax.cosine_onecycle_schedule(75, 2),
        "restarts(cosine(2, 10), 10, 3)": optax.sgdr_schedule(cycles),
    }.items():
        assert_close(
            [built(text)(k) for k in range(100)], [peer(k) for k in range(100)], 1e-5, 1e-6
        )


def test_parts_may_be_symbolic_or_your_own():
    peak, k = pytensor.shared(4.0), pt.lscalar()
    schedule = schedules.warmup(schedules.join([lambda k: peak / (k % 2 + 1), peak], [3]), 1)
    assert [schedule(k).eval({k: i}, mode="FAST_COMPILE") for i in range(5)] == [0, 4, 2, 4, 4]
    assert schedule(2).eval(mode="FAST_COMPILE") == 2
    assert schedules.warmup(lambda k: [5, 7][k], 1)(2) == 7


def test_restarts_go_on_for_ever():
    assert built("restarts(linear(4, 0, 4), 4)")(10**9 + 1) == 3


def test_text_in_a_config():
    rate = {
        "name": "Piecewise",
        "boundaries": ["1e3"],
        "values": ["1e-3", {"name": "constant", "value": "0"}],
    }
    assert from_config({"name": "sgd", "lr": rate}) == sgd(
        learning_rate=built("piecewise([1000], [0.001, constant(0)])")
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("linear(1, 0, 0)", "steps must be"),
        ("step(1, 0.5, 0.5)", "every must be"),
        ("piecewise([2, 1], [1, 2, 3])", "rising order"),
        ("piecewise([1], [1])", "needs 2 values, not 1"),
        ("piecewise(1, [1, 2])", "must be a list"),
        ("join([1], [5])", "needs 2 schedules"),
        ("restarts(1, 5, growth=0.5)", "1 or more"),
        ("piecewise([1, 2], [1, -1, 1])", "every value of the schedule for sgd's learning_rate"),
    ],
)
def test_bad_schedules_are_refused(text, reason):
    with pytest.raises(ValueError, match=reason):
        from_config(f"sgd(lr={text})")
