"""Guards, constraints, selectors and foreign rules."""

import numpy as np
import pytensor
import pytest
import reference
import reference_wrappers
from harness import NUMBA, PATHS, C, Run, assert_close, normal

from optrules import adam, clip, max_norm, momentum, nan_guard, sgd

SGD = sgd(learning_rate=0.1)


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.mark.parametrize(
    ("options", "grad", "wanted"),
    [
        ({"on_bad": "zero"}, [np.nan, 1], [2, 1.9]),
        ({"on_bad": "zero"}, [1e200, 1], [2, 1.9]),
        ({"on_bad": "zero", "max_norm": 4}, [3, 4], [2, 2]),
        ({"on_bad": "zero", "max_norm": 4}, [np.inf, 1], [2, 2]),
        ({"on_bad": "zero", "max_norm": 4}, [np.nan, 1], [2, 1.9]),
        ({"on_bad": "zero", "max_norm": 4}, [np.nan, 5], [2, 2]),
        ({"on_bad": "shrink"}, [np.inf, 1], [1.98, 1.98]),
        ({"on_bad": "shrink"}, [3, 4], [1.7, 1.6]),
        ({"max_norm": 4.9}, [3, 4], [2, 2]),
        ({"max_norm": 5}, [3, 4], [1.7, 1.6]),
    ],
)
def test_guard_modes(path, options, grad, wanted):
    assert_close(Run(nan_guard(SGD, **options), [2, 2], **path).step(grad), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_guard_draws_the_line_where_squares_overflow(path, dtype):
    first_bad = np.array(2.0 ** (np.finfo(dtype).maxexp // 2), dtype)
    run = Run(nan_guard(sgd), np.ones(2, dtype), **path)
    run.step([0, -np.nextafter(first_bad, 0 * first_bad)])
    assert run.state("nan_guard.skipped") == 0
    run.step([0, -first_bad])
    assert run.state("nan_guard.skipped") == 1


def test_clipping_first_rescues_a_gradient_whose_square_overflows(path):
    start = np.ones(2, "float32")
    assert_close(Run(clip(nan_guard(SGD)), start, **path).step([3e21, 4e21]), [0.94, 0.92], 1e-6)
    assert_close(Run(nan_guard(clip(SGD)), start, **path).step([3e21, 4e21]), [1, 1])


def test_entries_beside_a_bad_one_are_still_clipped(path):
    run = Run(clip(nan_guard(SGD, "zero")), [1, 1, 1], **path)
    assert_close(run.step([np.inf, 30, 40]), [1, 0.94, 0.92])


@pytest.mark.parametrize("position", [0, 70_001, 199_999])
def test_one_bad_entry_is_found_anywhere(position):
    run, grad = Run(clip(nan_guard(SGD)), np.ones(200_000, "float32")), np.ones(200_000)
    grad[position] = np.nan
    assert (run.step(grad) == 1).all()


def exhaust_patience(run):
    for grad in (np.nan, np.nan, 1, np.nan, np.nan):
        run.step([grad, 1])
    before = run.bits()
    with pytest.raises(FloatingPointError, match="patience=2"):
        run.step([np.nan, 1])
    assert run.bits() == before
    assert np.isfinite(run.step([1, 1])).all()
    assert run.state("nan_guard.in_a_row") == 0


@pytest.mark.parametrize("on_bad", ["skip", "zero", "shrink"])
def test_patience_raises_and_changes_nothing(path, on_bad):
    run = Run(nan_guard(adam, on_bad, patience=2), [1, 1], **path)
    exhaust_patience(run)


@pytest.mark.parametrize(
    ("mode", "fused"), [(NUMBA, True), (NUMBA, False), pytest.param("CVM", True, marks=C.marks)]
)
def test_patience_when_steps_run_in_place(mode, fused):
    exhaust_patience(Run(nan_guard(adam, "zero", patience=2), [1, 1], mode=mode, fused=fused))


def test_a_satisfied_constraint_keeps_every_bit(path):
    start, grad = normal(0, [(5, 4)] * 2, "float32")
    start[:, 0] *= 100
    free = Run(SGD, start, **path).step(grad)
    held = Run(max_norm(SGD, 10), start, **path).step(grad)
    np.testing.assert_array_equal(held[:, 1:], free[:, 1:])
    assert_close(np.linalg.norm(held[:, 0]), 10, 1e-6)


def test_a_projection_lands_exactly_from_far_away(path):
    run = Run(
        nan_guard(max_norm(max_norm(SGD, 5), 1)), np.array([[3e12], [4e12]], "float32"), **path
    )
    assert_close(run.step([[0], [0]]), [[0.6], [0.8]], 1e-6)


def test_max_norm_leaves_vectors_and_scalars_unless_selected(path):
    assert_close(Run(max_norm(SGD, 1), [3, 4], -2, **path).step([0, 0], 0), [[3, 4], -2])
    assert_close(
        Run(max_norm(SGD, 1, only="*"), [3, 4], -2, **path).step([0, 0], 0), [[0.6, 0.8], -1]
    )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((700, 300), 0),
        ((700, 300), 1),
        ((3, 90_000), 1),
        ((90_000, 3), 0),
        ((40, 70, 50), (0, 2)),
        ((40, 70, 50), 1),
    ],
)
def test_max_norm_across_tasks(shape, axis):
    start, grad = normal(0, [shape] * 2)
    limit = np.median(np.sqrt((start**2).sum(axis)))
    wanted = reference.trajectory(
        reference_wrappers.max_norm(reference.sgd(), limit, axis), [start], [[grad]]
    )
    assert_close(Run(max_norm(sgd, limit, axis), start).step(grad), wanted[0], atol=1e-14)


@pytest.mark.parametrize("axis", [2, -3, (0, 0), (1, -1)])
def test_an_axis_that_does_not_fit_names_the_parameter(axis):
    with pytest.raises(ValueError, match="parameter a"):
        Run(max_norm(sgd, 1, axis), np.ones((2, 2)))


def test_momentum_sees_a_step_too_small_to_move_the_parameter():
    run = Run(momentum(nan_guard(max_norm(SGD, 100))), np.ones((2, 2), "float32"))
    run.step(np.full((2, 2), 1e-12))
    assert_close(run.state("momentum.velocity"), np.full(4, -1e-13), 1e-6)


@pytest.mark.parametrize(
    ("selection", "chosen"),
    [
        (lambda ps: {"only": "w*"}, [0, 2]),
        (lambda ps: {"only": "w[1]"}, [2]),
        (lambda ps: {"only": ["b", ps[2]]}, [1, 2]),
        (lambda ps: {"only": ps[1]}, [1]),
        (lambda ps: {"only": lambda p: p.name == "b"}, [1]),
        (lambda ps: {"exclude": "b"}, [0, 2]),
        (lambda ps: {"only": "w*", "exclude": (p for p in ps[:1])}, [2]),
    ],
)
def test_selectors(selection, chosen):
    params = [pytensor.shared(np.zeros(2), name) for name in ("w0", "b", "w[1]")]
    updates = momentum(SGD, 0.5, **selection(params))([np.ones(2)] * 3, params)
    step = pytensor.function([], [], updates=updates, mode="FAST_COMPILE")
    step(), step()
    assert_close(
        [p.get_value()[0] for p in params], [-0.25 if i in chosen else -0.2 for i in range(3)]
    )


def test_a_mapping_names_the_parameters():
    p, q = pytensor.shared(1.0, "ignored"), pytensor.shared(1.0)
    updates = momentum(sgd, only="head")(p * q, {"body": p, "head": q}, fused=False)
    assert [x.name for x in updates][4:] == ["sgd.own_t[head]", "momentum.velocity[head]"]


@pytest.mark.parametrize(
    "selection",
    [
        {"only": "x*"},
        {"only": ["a", "typo"]},
        {"exclude": "x"},
        {"exclude": "*"},
        {"only": []},
        {"only": lambda p: False},
    ],
)
def test_a_selector_that_matches_nothing_is_an_error(selection):
    with pytest.raises(ValueError, match="no parameter"):
        Run(momentum(sgd, **selection), 1, 1)


def old_theano_momentum(grads, params, rate=0.1):
    pairs = []
    for p, g in zip(params, grads, strict=True):
        velocity = pytensor.shared(0 * p.get_value(), "velocity")
        pairs += [(velocity, 0.5 * velocity - rate * g), (p, p + 0.5 * velocity - rate * g)]
    return pairs


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_wrapping_a_foreign_rule(dtype):
    run = Run(clip(nan_guard(old_theano_momentum)), np.ones(2, dtype), rate=np.float64(0.2))
    assert_close(run.step([3, 4]), [0.88, 0.84], 1e-6)
    before = run.bits(leaving_out=("nan_guard",))
    run.step([np.nan, 4])
    assert run.bits(leaving_out=("nan_guard",)) == before
    assert_close(run.step([0, 0]), [0.82, 0.76], 1e-6)


def test_a_foreign_rule_may_call_optrules():
    run = Run(nan_guard(lambda grads, params: adam(grads, params, 0.1)), [1, 1])
    assert_close([run.step([g, g])[0] for g in (np.nan, 1)], [1, 0.9], 1e-8)


def test_a_foreign_rule_that_returns_no_updates():
    with pytest.raises(TypeError, match="dict or as pairs"):
        Run(clip(lambda grads, params: None), 1)
