"""`sparse_rows`, against one model for each row."""

import tracemalloc

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import reference
from catalogue import FIRST_ORDER
from harness import JAX, NUMBA, PYTHON, C, Late, Run, assert_close, normal

import optrules
from optrules import adam, clip, nan_guard, sgd, sparse_rows

BATCHES = [[0, 2, 2, -1], [3, 3, 3, 3], [5, 2, 0, -6], [1, 0, 0, 2]]


def lookup(rule, start, mode=PYTHON, **options):
    """A step whose loss gives each row that it looks up the gradient that it is passed."""
    table, rows = pytensor.shared(start, "table"), pt.lvector("rows")
    grads = pt.tensor(dtype=start.dtype, shape=(None,) * start.ndim)
    updates = rule({table: rows})((table[rows] * grads).sum(), [table], **options)
    return table, updates, pytensor.function([rows, grads], [], updates=updates, mode=mode)


def assert_rows_step_alone(name, shape, **options):
    (start,) = normal(0, [shape])
    table, _, step = lookup(lambda x: sparse_rows(optrules.get(name), x), start, **options)
    seen = [[] for _ in start]
    for seed, rows in enumerate(BATCHES):
        (grads,) = normal(seed, [(4, *shape[1:])])
        step(rows, grads)
        for row in set(np.mod(rows, 6)):
            seen[row].append([grads[np.mod(rows, 6) == row].sum(axis=0)])
    wanted = [
        reference.trajectory(getattr(reference, name)(), [p], x)[0]
        for p, x in zip(start, seen, strict=True)
    ]
    assert_close(table.get_value(), np.array(wanted))
    assert table.get_value()[4].tobytes() == start[4].tobytes()


@pytest.mark.parametrize("name", sorted(set(FIRST_ORDER) - {"adasecant", "eve"}))
def test_each_row_has_its_own_state_and_step_count(name):
    if name in ("adafactor", "lamb", "lars", "muon", "prodigy", "schedule_free_adamw", "soap"):
        with pytest.raises(ValueError, match=f"^{name} needs the whole"):
            assert_rows_step_alone(name, (6, 3))
    else:
        assert_rows_step_alone(name, (6, 3))


@pytest.mark.parametrize(
    ("mode", "shape"),
    [
        (NUMBA, (6, 3)),
        (PYTHON, (6,)),
        (PYTHON, (6, 2, 2)),
        pytest.param("JAX", (6, 3), marks=JAX.marks),
    ],
)
def test_modes_and_ranks(mode, shape):
    assert_rows_step_alone("nadam", shape, mode=mode, fused=len(shape) < 3)


@pytest.mark.parametrize(
    "rule",
    [
        lambda x: clip(nan_guard(sparse_rows(sgd(learning_rate=0.1), x))),
        lambda x: sparse_rows(nan_guard(clip(sgd(learning_rate=0.1))), x),
    ],
)
def test_a_norm_counts_each_row_once_and_a_skip_counts_no_step(rule):
    table, updates, step = lookup(rule, np.ones((3, 1), "float32"))
    step([1, 0], [[np.nan], [1]])
    step([0, 2, 0], [[1], [4], [2]])
    assert_close(table.get_value().ravel(), np.array([0.94, 1, 0.92]), 1e-6)
    assert [x.get_value().ravel().tolist() for x in updates if "row_t" in x.name] == [[1, 0, 1]]


def test_an_empty_batch_and_an_index_out_of_range():
    table, _, step = lookup(lambda x: clip(nan_guard(sparse_rows(adam, x))), np.ones((3, 2)))
    step(np.zeros(0, "int64"), np.zeros((0, 2)))
    for index in (3, -4):
        with pytest.raises(IndexError):
            step([0, index], np.ones((2, 2)))
    assert (table.get_value() == 1).all()


def test_several_lookups_and_a_dense_use_beside_other_parameters():
    table, bias = pytensor.shared(np.ones((5, 2))), pytensor.shared(np.ones(2))
    first, second = pt.lmatrix(), pt.lscalar()
    looked_up = (table[first] + bias).sum() + 10 * table[second[None]].sum() + table[[4]].sum()
    for loss, extra in [(looked_up, 0), (looked_up + table.sum(), 1)]:
        updates = sparse_rows(sgd(learning_rate=1), {table: [first, second]})(loss, [table, bias])
        values = {first: [[0, 1], [1, 1]], second: 1}
        moved = 1 - updates[table].eval(values, mode=PYTHON)[:, 0]
        assert (moved - extra).tolist() == [1, 13, 0, 0, 1]
        assert updates[bias].eval(values, mode=PYTHON, on_unused_input="ignore").tolist() == [
            -3,
            -3,
        ]


def test_constraints_inside_act_on_the_rows_and_decay_outside_on_all():
    inside = Late(lambda p: sparse_rows(optrules.unit_norm(sgd), {p[0]: [1]}))
    assert_close(
        Run(inside, [[3, 4], [3, 4]]).step(np.zeros((2, 2))), np.array([[3, 4], [0.6, 0.8]])
    )
    outside = Late(
        lambda p: optrules.weight_decay(sparse_rows(sgd(learning_rate=0.5), {p[0]: [1]}), 1)
    )
    assert_close(Run(outside, [2, 2]).step([0, 1]), np.array([1, 0.5]))


def test_padding_adds_nothing_to_a_norm():
    def end(rows):
        rule = optrules.gradient_noise(clip(sgd(learning_rate=1)), eta=100, seed=0)
        table, _, step = lookup(lambda x: sparse_rows(rule, x), np.zeros((2, 3)))
        step(rows, np.zeros((len(rows), 3)))
        return np.linalg.norm(table.get_value())

    assert_close([end([0]), end([0] * 50)], [1, 1])


def test_a_gradient_in_another_row_is_stepped_and_clipped_too():
    rule = Late(lambda p: clip(sparse_rows(sgd(learning_rate=1.3), {p[0]: [0]})))
    assert_close(Run(rule, [1, 1], [1]).step([3, 12], [4]), [np.array([0.7, -0.2]), 0.6])


def test_tied_weights_step_as_under_the_dense_rule():
    table, rows = pytensor.shared(normal(0, [(4, 2)])[0]), pt.lvector()
    loss = (table[rows] @ table.T).sum()
    ends = [
        rule(loss, [table])[table].eval({rows: [1]}, mode=PYTHON)
        for rule in (sparse_rows(adam, {table: rows}), adam)
    ]
    assert_close(*ends)


@pytest.mark.parametrize("mode", [NUMBA, pytest.param("CVM", marks=[*C.marks, pytest.mark.slow])])
def test_nothing_as_large_as_the_table_is_built(mode):
    start, rows = np.ones((100_000, 8), "float32"), pt.lvector()
    table, w = pytensor.shared(start), pytensor.shared(start[0])
    groups = optrules.partition({table: sparse_rows(adam, {table: rows})}, sgd)
    rule = clip(nan_guard(optrules.weight_decay(groups, 0.1, exclude=table)), 100)
    updates = rule((table[rows] * w).sum(), [table, w])
    step = pytensor.function([rows], [], updates=updates, mode=mode)
    step([1, 2])
    tracemalloc.start()
    step([1, 3])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < start.nbytes / 50
    assert_close(table.get_value()[:5, 0], np.array([1, 0.998, 0.999, 0.999, 1]), 1e-5)
    assert_close(w.get_value(), 0.979 * 0.999 - 0.01999, 1e-6)
