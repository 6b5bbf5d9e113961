"""Tracing two tensors of each kind gives what tracing them all does."""

import itertools

import numpy as np
import pytensor.tensor as pt
import pytest
from catalogue import DEFINITIONS, FIRST_ORDER, build, guarded
from harness import Run, assert_close, normal

import optrules
from optrules import adam, partition, rule, sgd, toolkit, wrapper
from optrules.calling import updates

SHAPES = [(3, 4), (4,), (3, 4), (4,), (3, 4), (4,), ()] * 2 + [(3, 4), (4,), (2, 2)]
ALIKE = [x for x in DEFINITIONS if x.alike or x.name in FIRST_ORDER]


@pytest.fixture
def both_ways(monkeypatch):
    """Checks that the two agree, and says whether the short way was taken."""

    def compare(made, shapes=SHAPES):
        real, taken = updates.sampled, []
        monkeypatch.setattr(updates, "sampled", lambda *x: taken.append(real(*x)) or taken[0])
        short = Run(made(), *normal(0, shapes, "float32"))
        monkeypatch.setattr(updates, "sampled", lambda *_: None)
        whole = Run(made(), *normal(0, shapes, "float32"))
        for seed in range(1, 6):
            grads = normal(seed, shapes)
            grads[-3][0] = np.nan if seed == 3 and "guard" in repr(made()) else 1
            short.step(*grads), whole.step(*grads)
        ours, theirs = (optrules.state_dict(x.updates) for x in (short, whole))
        assert ours.keys() == theirs.keys()
        assert_close(list(ours.values()), [theirs[name] for name in ours], 1e-6)
        assert optrules.metrics(short.updates) == optrules.metrics(whole.updates)
        return taken[0] is not None

    return compare


@pytest.mark.parametrize("definition", ALIKE, ids=lambda definition: definition.name)
def test_every_rule_and_wrapper_that_allows_it(definition, both_ways):
    shapes = [(3, 4), (4,)] * 5
    was_short = both_ways(lambda: build(definition), shapes)
    assert was_short or definition.name == "adagrad_window"


def test_a_whole_recipe_in_groups(both_ways):
    groups = partition({lambda p: p.ndim == 2: optrules.muon}, optrules.lars)
    decayed = optrules.weight_decay(groups, 0.1, only=lambda p: p.ndim > 0)
    assert both_ways(lambda: optrules.ema(guarded(optrules.accumulate(decayed, 2))))


def test_what_treats_tensors_differently_is_traced_whole(both_ways):
    @rule
    def by_name(p, g, state, t):
        return -g * (2 if p.name == "o" else 1)

    def counting():
        calls = itertools.count()

        @rule
        def by_order(p, g, state, t):
            return -g * (next(calls) % len(SHAPES))

        return by_order

    @wrapper(alike=True)
    def chained(inner, params, grads, state, t):
        return inner([g / sum((x**2).sum() for x in grads) for g in grads])

    @wrapper(alike=True)
    def own_stack(inner, params, grads, state, t):
        return inner([g * pt.stack([g.max(), toolkit.norm(g).value]).sum() for g in grads])

    for made in (by_name, chained(sgd), own_stack(sgd), optrules.gradient_noise(adam, seed=0)):
        assert not both_ways(lambda made=made: made)
    ones = [np.ones(shape) for shape in SHAPES]
    moved = [1 - x.max() for x in Run(counting(), *ones).step(*ones)]
    assert len(set(moved)) == len(SHAPES)


@pytest.mark.parametrize(
    "definition", [x for x in DEFINITIONS if x.any_shape], ids=lambda x: x.name
)
def test_two_tensors_stand_for_those_of_any_shape(definition, both_ways):
    shapes = [(2 + i, 3) for i in range(6)] + [(2 + 20 * i,) for i in range(6)]
    assert both_ways(lambda: guarded(build(definition)), shapes)
