"""`low_precision(bits=8)`."""

import numpy as np
import pytest
from harness import PATHS, Late, Run, assert_close, fused_steps, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from on_arrays import ArrayRun, sliced, transposed, whole

import optrules
from optrules import adam, low_precision, nan_guard
from optrules.graph.blocks import HALF_A_LEVEL, from_blocks, to_blocks
from optrules.toolkit import EightBits


@optrules.rule
def _remember(p, g, state, t):
    """Steps by what it stored in the step before."""
    step, state.last = state.last, g
    return step - p


REMEMBER, ADAM = (low_precision(x, bits=8) for x in (_remember, adam))


def levels_around(x):
    """Floats with three bits of mantissa, worked out without their bits."""
    gap = 2.0 ** (np.floor(np.log2(abs(x.astype("float64")))) - 3)
    return np.floor(x / gap) * gap, np.ceil(x / gap) * gap


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("signed", [False, True])
def test_each_entry_takes_a_neighbouring_level_and_is_right_on_average(path, signed):
    values = np.exp(normal(0, [(3, 100)], "float32")[0])
    values[::2] *= -1 if signed else 1
    run = Run(REMEMBER, 0 * values, **path)
    run.step(values)
    draws = np.array([run.step(values) for _ in range(400)])
    low, high = levels_around(values)
    assert ((draws == low) | (draws == high)).all()
    assert (abs(draws.mean(axis=0) - values) <= 0.12 * (high - low)).all()


def test_entries_far_below_a_blocks_largest():
    values = np.full((2, 128), 1e-6, "float32")
    values[:, 0], values[1, 1], values[1, 2] = (-1, 1e5), 1e-20, 0
    run = Run(REMEMBER, 0 * values)
    run.step(values)
    draws = np.array([run.step(values) for _ in range(300)])
    assert_close(draws[:, 0, 1:].mean(), 1e-6, 0.1)
    assert (draws[:, 1, 1] > 0).all()
    assert not draws[:, 1, 2].any()


@pytest.fixture(scope="module")
def both_paths():
    return [Run(REMEMBER, np.zeros(300, "float32"), fused=x) for x in (True, False)]


@settings(max_examples=60)
@given(arrays("float32", 300, elements=st.floats(width=32)), st.booleans())
def test_the_kernels_compute_the_same_bits_as_numpy(both_paths, values, has_signs):
    for run in both_paths:
        run.params[0].set_value(np.zeros(300, "float32"))
        run.step(values if has_signs else abs(values))
    fused, plain = (optrules.state_dict(run.updates) for run in both_paths)
    np.testing.assert_equal(fused, plain)
    assert np.isfinite(fused["a"]).all()


def test_it_is_one_pass_of_a_quarter_the_state():
    cost = optrules.explain(low_precision(optrules.adamw, bits=8))
    assert (cost.passes, cost.state_bytes, cost.left_out) == (1, 2.0, [])
    assert cost.bytes_moved < 16.2
    assert len(fused_steps(Run(ADAM, np.ones(200)).function)) == 1


@pytest.mark.parametrize(
    "text", ["adam", "lamb", "momentum(nan_guard(max_norm(rmsprop, 3)))", "muon"]
)
def test_any_layout_and_thread_count_gives_the_same_run(text, set_threads):
    rule, shapes, ends = low_precision(optrules.from_config(text), bits=8), [(700, 401), (50,)], []
    for threads, layout in [(1, whole), (2, whole), (2, transposed), (1, sliced)]:
        set_threads(threads)
        run = ArrayRun(rule, *normal(0, shapes, "float32"), layouts=[layout])
        for seed in range(1, 4):
            run.step(*normal(seed, shapes))
        ends.append(run.values[0])
    exact = ArrayRun(optrules.from_config(text), *normal(0, shapes, "float32"))
    start = exact.values[0]
    for seed in range(1, 4):
        exact.step(*normal(seed, shapes))
    assert np.array_equal(ends[0], ends[1])
    for end, allowed in [(ends[2], 1e-3), (ends[3], 1e-3), (exact.values[0], 0.06)]:
        assert np.linalg.norm(ends[0] - end) < allowed * np.linalg.norm(ends[0] - start)


def test_a_spike_or_a_long_run_of_zeros_never_gives_a_large_step():
    rng, w = np.random.default_rng(0), np.zeros(1024, "float32")
    optimizer, largest = optrules.Optimizer(ADAM(learning_rate=1), w), 0
    scales = 10 ** rng.uniform(-6, 0, 1024)
    for step in range(6000):
        g = rng.standard_normal(1024) * scales * (not 1000 < step < 5000)
        g[rng.integers(1024)] *= 1e6 if step % 300 == 299 else 1
        w[:] = 0
        optimizer.step(g.astype("float32"))
        largest = max(largest, abs(w).max())
    assert 3 < largest < 10  # Exact Adam's bound is 7.3 times the rate.


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_skipped_step_keeps_every_bit(path, native, request):
    if native:
        request.getfixturevalue("native_jax")
    rule = low_precision(optrules.momentum(nan_guard(adam, patience=3)), bits=8)
    run = Run(rule, np.ones(200), **path)
    run.step(*normal(1, [(200,)]))
    before = optrules.state_dict(run.updates)
    run.step(np.full(200, np.nan))
    after = optrules.state_dict(run.updates)
    for name, is_kept in {"adam.m": True, "adam.v": True, "momentum.velocity": False}.items():
        assert np.array_equal(before[f"{name}:blocks[a]"], after[f"{name}:blocks[a]"]) == is_kept


def test_a_checkpoint_is_narrow_resumes_exactly_and_loads_in_any_precision(tmp_path):
    start, g = normal(0, [(100, 100)] * 2, "float32")
    first, second = ArrayRun(ADAM, start), Run(ADAM, 0 * start)
    first.step(g)
    optrules.save(tmp_path / "run", first.optimizer)
    assert (tmp_path / "run").stat().st_size < 6.3 * start.size
    optrules.load(tmp_path / "run", second.updates)
    assert_close(first.step(g * g), second.step(g * g), 0)
    held = optrules.state_dict(first.optimizer)["adam.m:blocks[a]"]
    for rule in (adam, low_precision(adam)):
        other, back = Run(rule, start), Run(ADAM, start)
        optrules.load_state_dict(other.updates, optrules.state_dict(first.optimizer))
        optrules.load_state_dict(back.updates, optrules.state_dict(other.updates))
        again = optrules.state_dict(back.updates)["adam.m:blocks[a]"]
        assert_close(*(EightBits().decoded(x, start.shape) for x in (held, again)), 0, 1e-5)


def test_only_some_rows_are_refused():

    with pytest.raises(ValueError, match="only some rows"):
        Run(Late(lambda p: optrules.sparse_rows(ADAM, {p[0]: [0]})), np.ones((50, 4)))


@pytest.mark.parametrize("spike", [1e22, 3e38, np.inf])
def test_a_gradient_whose_square_overflows_gives_no_long_step(spike):
    rule = low_precision(optrules.nan_guard(optrules.adam(learning_rate=1)), bits=8)
    optimizer = optrules.Optimizer(rule, [w := np.zeros(128, "float32")])
    for i in range(30):
        g, before = np.full(128, 1e-3, "float32"), w.copy()
        g[0] = spike if i == 3 else g[0]
        optimizer.step([g])
        assert abs(w - before).max() < 1.5
    assert optrules.metrics(optimizer)["skipped"] == (spike == np.inf)


@pytest.mark.parametrize("shape", [(), (0, 3), (130,), (2**16,), (3, 50_001)])
def test_the_host_codes_by_slabs_as_it_would_all_at_once(shape):
    rng, codec = np.random.default_rng(0), EightBits()
    values = np.asarray(rng.normal(size=shape) * np.exp(3 * rng.normal(size=shape)), "float32")
    held = to_blocks(np, values, np.array(HALF_A_LEVEL))
    assert np.array_equal(codec.encoded(values), held)
    assert np.array_equal(codec.decoded(held, shape), from_blocks(np, held, shape))
