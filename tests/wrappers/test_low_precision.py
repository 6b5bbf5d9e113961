"""bfloat16 state, parameters and gradients on the CPU, against ml_dtypes and closed forms."""

import harness
import numpy as np
import pytest
from harness import JAX, NUMBA, PYTHON, C, Run, assert_close, normal
from ml_dtypes import bfloat16
from on_arrays import ArrayRun

import optrules
from optrules import Optimizer, adam, low_precision, rule, sgd
from optrules.graph.bfloat16 import nearest, widened
from optrules.state.codecs import Codec

pytestmark = pytest.mark.oldest
EVERY_PATTERN = np.arange(2**16).astype("uint16")


@pytest.fixture
def remember():
    @rule
    def remember(p, g, state, t):
        state.last = g
        return 0 * p

    return remember


def test_rounding_to_the_nearest():
    values = np.random.default_rng(0).integers(2**32, size=10**5).astype("uint32").view("float32")
    values = np.append(values, np.float32([1 + 2**-8, 1 + 3 * 2**-8, np.inf, -0.0]))
    with np.errstate(invalid="ignore"):
        wanted = values.astype(bfloat16).astype("float32")
    overflows = np.isinf(wanted) & np.isfinite(values)
    wanted[overflows] = np.sign(values[overflows]) * float.fromhex("0x1.fep127")
    np.testing.assert_array_equal(widened(nearest(values)), wanted)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_every_16_bit_gradient_is_read_exactly(dtype, remember):
    optimizer = Optimizer(remember, {"w": np.zeros(2**16, "float32")})
    optimizer.step(g := EVERY_PATTERN.view(dtype))
    np.testing.assert_array_equal(
        harness.widened(optrules.state_dict(optimizer))["remember.last[w]"], g.astype("float32")
    )


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("mode", [PYTHON, NUMBA, C, JAX])
def test_a_store_takes_a_neighbour_without_bias_and_alike_in_every_mode(mode, fused, remember):
    g = np.full((400, 250), 1 + 0.3 / 128, "float32")
    g[0, :5] = np.nan, np.inf, -np.inf, 0, -3
    g[0, :1].view("uint32")[0] = 2**31 - 1  # A NaN that would carry into the sign.
    run = Run(low_precision(remember), np.zeros_like(g), mode=mode, fused=fused)
    arrays = ArrayRun(low_precision(remember), np.zeros_like(g))
    run.step(g, loss=0), arrays.optimizer.step(g)
    found, other = (
        harness.widened(optrules.state_dict(x))["remember.last[a]"]
        for x in (run.updates, arrays.optimizer)
    )
    np.testing.assert_array_equal(found, other)
    np.testing.assert_array_equal(found[0, :5], g[0, :5])
    assert set(found[1:].flat) == {1, 1 + 1 / 128}
    assert abs((found[1:] > 1).mean() - 0.3) < 0.005


def test_a_slow_average_follows_its_input_up_and_down():
    run, wanted = ArrayRun(low_precision(adam), np.zeros(4000, "float32")), 0
    for size in (1, 0.5):
        for _ in range(3000):
            run.optimizer.step(np.full(4000, size, "float32"))
            wanted = 0.999 * wanted + 0.001 * size**2
        v = harness.widened(optrules.state_dict(run.optimizer))["adam.v[a]"]
        assert_close(v.mean(), wanted, 0.005)
        assert v.std() < 0.06 * wanted


def test_steps_far_below_a_parameters_precision_add_up():
    p = np.ones(10_000, bfloat16)
    optimizer = Optimizer(sgd(learning_rate=1e-5), p)
    for _ in range(2000):
        optimizer.step(np.ones(10_000, bfloat16))
    moved = 1 - p.astype("float64")
    assert_close(moved.mean(), 0.02, 0.02)
    # As if each step were drawn on its own.
    assert_close(moved.std(), (0.02 / 256) ** 0.5, 0.1)


def test_the_bits_depend_on_neither_threads_nor_a_resume(tmp_path, set_threads):
    def start():
        return ArrayRun(low_precision(adam), normal(0, [(700, 900)])[0].astype(bfloat16))

    ends = []
    for threads in (1, 3):
        set_threads(threads)
        run = start()
        for seed in range(1, 5):
            run.optimizer.step(normal(seed, [(700, 900)], "float16"))
            if threads > 1:
                optrules.save(tmp_path / "run", run.optimizer)
                optrules.load(tmp_path / "run", (run := start()).optimizer)
        ends.append(run.bits())
    assert ends[0] == ends[1]


def test_it_halves_the_state_and_keeps_what_must_be_exact():
    explained = optrules.explain(low_precision(optrules.adamw))
    assert (explained.state_bytes, explained.bytes_moved, explained.left_out) == (4, 20, [])
    assert optrules.explain(low_precision(adam, exclude="bias")).state_bytes == 6
    assert optrules.explain(low_precision(optrules.ema(adam))).state_bytes == 8


def test_a_float32_checkpoint_goes_on_in_low_precision():
    exact, rounded = (Run(x, np.ones(50, "float32")) for x in (adam, low_precision(adam)))
    exact.step(*normal(0, [50]))
    report = optrules.load_state_dict(rounded.updates, state := optrules.state_dict(exact.updates))
    assert not report.missing
    wanted = state["adam.m[a]"].astype(bfloat16).astype("float32")
    assert_close(harness.widened(optrules.state_dict(rounded.updates))["adam.m[a]"], wanted, 0)


@pytest.mark.fast
@pytest.mark.parametrize(
    "fields", [{"name": "new"}, {"torch_dtype": "float16"}, {"name": "new", "torch_dtype": "int8"}]
)
def test_a_codec_that_a_state_dict_could_not_tell_apart_is_refused(fields):
    with pytest.raises(TypeError, match="needs a name, and a torch_dtype"):
        type("New", (Codec,), fields)
