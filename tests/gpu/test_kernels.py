"""The kernels' results, against the plain graph."""

import numpy as np
import pytensor.tensor as pt
import pytest
import reference
import reference_wrappers
from catalogue import PRINTABLE, VARIED, build, guarded
from formulas import FUSABLE, assert_every_operation_matches, from_formula
from harness import Run, assert_close, assert_same_steps, normal, slow_unless
from hypothesis import given, settings
from hypothesis import strategies as st
from on_arrays import shifted, sliced, transposed, whole
from on_device import DeviceArray, GpuRun

import optrules
from optrules import adam, adasecant, clip, max_norm, nan_guard, rule, sgd, wrapper

pytestmark = pytest.mark.usefixtures("cuda")

# Tails of each length, a scalar, an empty tensor, and one that needs two blocks.
RAGGED = [(3, 7), (7,), (), (0, 2), (4,), (2, 1, 3), (67, 131), (9, 2)]
LAYOUTS = [whole, shifted, transposed, sliced]


def ragged(seed):
    values = normal(seed, RAGGED)
    return [x.astype("float32") if i in (0, 1, 3, 6) else x for i, x in enumerate(values)]


def assert_same(actual, wanted, start, rtol=1e-5):
    assert [x.dtype for x in actual] == [x.dtype for x in wanted]
    assert_same_steps(actual, wanted, start, rtol)


@pytest.mark.parametrize(
    ("definition", "stacked"),
    [slow_unless(x.name == "adam", x, False) for x in PRINTABLE if x.role == "rule"]
    + [slow_unless(x.name in VARIED or i % 4 == 0, x, True) for i, x in enumerate(PRINTABLE)],
    ids=lambda x: getattr(x, "name", "stacked" if x else "bare"),
)
def test_every_rule_matches_the_plain_graph(definition, stacked):
    made = build(definition, guarded) if stacked else build(definition)
    layouts = [shifted, whole, whole] if stacked else [whole]
    on_gpu, plain = GpuRun(made, *ragged(0), layouts=layouts), Run(made, *ragged(0), fused=False)
    counters = "nan_guard_2." if definition.name == "nan_guard" else "nan_guard."
    for seed in range(1, 13):
        grads = ragged(seed)
        if skipped := stacked and seed % 4 == 1:
            grads[6][-1, -1] = np.nan if seed % 8 == 1 else np.inf
            before = on_gpu.bits(leaving_out=counters)
        on_gpu.step(*grads), plain.step(*grads)
        if skipped:
            assert on_gpu.bits(leaving_out=counters) == before
    # The last bit of a norm can tip a store to the other bfloat16. A test below compares the bits.
    rtol = 2**-8 if definition.name == "low_precision" else 1e-5
    assert_same(on_gpu.values, plain.values, ragged(0), rtol)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_run_matches_numpy(dtype):
    shapes = [(3, 7), (1030,)]
    gradients = [normal(seed, shapes, dtype) for seed in range(1, 201)]
    for grads in gradients[::17]:
        grads[1][-1] = np.nan
    run = GpuRun(clip(nan_guard(adam), 30), *normal(0, shapes, dtype))
    for grads in gradients:
        run.step(*grads)
    model = reference_wrappers.clip(reference_wrappers.nan_guard(reference.adam()), 30)
    wanted = reference.trajectory(model, normal(0, shapes, dtype), gradients)
    assert_close(run.values, wanted, *((1e-5, 1e-5) if dtype == "float32" else (1e-11, 1e-13)))
    assert run.state("nan_guard.skipped") == 12
    assert run.state("adam.t") == 188


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_operation_matches_pytensor_on_awkward_values(dtype):
    assert_every_operation_matches(GpuRun, dtype)


@pytest.mark.parametrize("name", FUSABLE)
def test_users_rules(name):
    def values(seed):
        return [*normal(seed, [(3, 4), (1, 1)], "float32"), *normal(seed, [(1, 5), (300, 40)])]

    made = from_formula(FUSABLE[name])
    on_gpu, plain = GpuRun(made, *values(0)), Run(made, *values(0), fused=False)
    for seed in (1, 2, 3):
        on_gpu.step(*values(seed)), plain.step(*values(seed))
    assert_same(on_gpu.values, plain.values, values(0))


@settings(max_examples=25)
@given(st.data())
def test_any_shape_layout_and_axes(data):
    lengths = st.sampled_from([2, 3, 5, 33, 300, 2100])
    shape = data.draw(st.lists(lengths, min_size=2, max_size=4).filter(lambda x: np.prod(x) < 3e4))
    axes = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1, max_size=len(shape) - 1))
    own, theirs = (data.draw(st.sampled_from(LAYOUTS)) for _ in range(2))
    p, g = normal(0, [shape, shape])

    @rule
    def centre(p, g, state, t):
        return g.sum(axis=tuple(axes), keepdims=True) - g

    found = GpuRun(centre, p, layouts=[own]).step(g, layouts=[theirs])
    assert_close(found, p + g.sum(axis=tuple(axes), keepdims=True) - g, 1e-9, 1e-11)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tails_and_unaligned_views(dtype):
    sizes = [*range(10), 1023, 1025, 8191, 8192, 8193, 16387]
    start, grads = (normal(seed, sizes, dtype) for seed in (0, 1))
    wanted = reference.trajectory(reference_wrappers.clip(reference.adam()), start, [grads, grads])
    for own, theirs in [(whole, whole), (shifted, whole), (whole, shifted), (sliced, sliced)]:
        run = GpuRun(clip(adam), *start, layouts=[own])
        run.step(*grads, layouts=[theirs]), run.step(*grads)
        assert_same_steps(run.values, wanted, start)


def test_results_are_the_same_bits_every_time():
    shapes = [(150, 170), (9000,)]
    runs = [GpuRun(max_norm(clip(adasecant), 5), *normal(0, shapes)) for _ in range(3)]
    for run in runs:
        run.step(*normal(1, shapes)), run.step(*normal(2, shapes))
    assert runs[0].bits() == runs[1].bits() == runs[2].bits()


def test_norms_neither_overflow_nor_underflow():
    for dtype, size in [("float32", 1e19), ("float64", 1e300)]:
        run = GpuRun(clip(sgd(learning_rate=0.1)), np.ones(2, dtype))
        assert_close(run.step([3 * size, 4 * size]), [0.94, 0.92], 1e-6)
        assert_close(run.step([0, 0]), [0.94, 0.92], 1e-6)
    run = GpuRun(clip(sgd(learning_rate=1), 1e-300), [0, 0])
    assert_close(run.step([3e-250, 4e-250]), [-0.6e-300, -0.8e-300])


def test_one_tensor_can_read_what_another_overwrites():
    @wrapper
    def swap(inner, params, grads, state, t):
        inner(grads)
        return [params[1] - params[0], params[0] - params[1] + pt.constant(np.arange(9000.0))]

    a, b = normal(0, [9000, 9000])
    run = GpuRun(swap(sgd), a, b, layouts=[whole, sliced])
    assert_close(run.step(a, a), [b, a + np.arange(9000)], 1e-9, 1e-12)


@pytest.mark.parametrize("name", ["muon", "soap", "gradient_noise"])
def test_array_functions_run_between_the_kernels(name):
    made = guarded(
        optrules.from_config({"gradient_noise": "gradient_noise(adam, seed=0)"}.get(name, name))
    )
    shapes = [(4, 4), (3,)]
    on_gpu = GpuRun(made, *normal(0, shapes), layouts=[transposed, sliced])
    plain = Run(made, *normal(0, shapes), fused=False)
    for seed in range(1, 5):
        on_gpu.step(*normal(seed, shapes), layouts=[sliced]), plain.step(*normal(seed, shapes))
    assert_same(on_gpu.values, plain.values, normal(0, shapes))


def test_16_bits_are_read_and_rounded_as_on_the_cpu():
    ml_dtypes = pytest.importorskip("ml_dtypes")

    def on_device(x):
        array = DeviceArray(x.view("int16"), typestr="<V2")
        array.dtype = x.dtype.name
        return array

    made = optrules.low_precision(sgd(learning_rate=0.25, momentum=0.5))
    p = normal(0, [2**16 + 3])[0].astype(ml_dtypes.bfloat16)
    q = on_device(p)
    optimizers = optrules.Optimizer(made, [p]), optrules.Optimizer(made, [q])
    for dtype in (ml_dtypes.bfloat16, np.float16):
        g = np.arange(p.size).astype("uint16").view(dtype)
        optimizers[0].step([g]), optimizers[1].step([on_device(g)])
    np.testing.assert_equal(*map(optrules.state_dict, optimizers))
