"""`gpu.Optimizer`: its arguments, its errors, and how it uses the device."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import Run, assert_close, normal
from on_arrays import shifted, sliced, transposed
from on_device import DeviceArray, GpuRun

import optrules
from optrules import adam, clip, gpu, max_norm, nan_guard, rule, sgd
from optrules.cuda import driver, grid

pytestmark = pytest.mark.usefixtures("cuda")
SGD = sgd(learning_rate=0.1)


def ones(*shape, **interface):
    return DeviceArray(np.ones(shape), **interface)


def viewed(array, offset=0, **interface):
    interface = (
        array.__cuda_array_interface__ | {"data": (array.address + offset, False)} | interface
    )
    return SimpleNamespace(__cuda_array_interface__=interface, base=array)


def test_is_available():
    assert gpu.available() is True


def test_forms_of_parameters_and_gradients():
    w, b, g = ones(2, 2), ones(2), [ones(2, 2), ones(2)]
    optimizer = gpu.Optimizer(max_norm(SGD, 1, only="w*"), {"w1": w, "b": b})
    optimizer.step({"b": g[1], "w1": g[0]})
    assert_close([w.get(), b.get()], [0.5**0.5, 0.9])
    gpu.Optimizer(SGD, (x for x in (w, b))).step(iter(g))
    gpu.Optimizer(gpu.fused(SGD), b).step(g[1])
    by_size = optrules.freeze(SGD, only=lambda p: p.get_value(borrow=True).size > 2)
    gpu.Optimizer(by_size, {0: w, ("layer", 1): b}).step({0: g[0], ("layer", 1): g[1]})
    assert_close([w.get(), b.get()], [0.5**0.5 - 0.1, 0.6])


def test_a_gradient_may_change_its_layout():
    run = GpuRun(adam(learning_rate=0.1), np.ones((2, 2)))
    g = [[1, -1], [1, 1]]
    assert_close(run.step(g, layouts=[transposed]), np.array([[0.9, 1.1], [0.9, 0.9]]), 1e-7)
    for layout in (shifted, sliced, transposed):
        run.step(g, layouts=[layout])
    assert_close(run.values[0], np.array([[0.6, 1.4], [0.6, 0.6]]), 1e-7)


def test_a_gradient_may_be_broadcast_and_read_only():
    p, one = ones(2, 3), ones(1)
    optimizer = gpu.Optimizer(SGD, [p])
    optimizer.step([viewed(one, shape=(2, 3), strides=(0, 0), data=(one.address, True))])
    assert_close(p.get(), 0.9)


def test_a_torch_tensor_has_its_own_dtype_whatever_its_interface_says(monkeypatch):
    class Tensor(DeviceArray):  # torch 2.6 describes bfloat16 as "<f2".
        dtype, layout = "torch.bfloat16", "torch.strided"

        def storage_offset(self):
            return 0

        def is_neg(self):
            return False

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor))
    assert optrules.arrays.views.view_of(Tensor(np.ones(2, "float16")), "g").dtype == "bfloat16"


@pytest.mark.parametrize("inner", ["adam", "momentum(nan_guard(lamb))"])
def test_8_bit_state_has_the_cpus_bits_in_any_layout(inner):
    rule = optrules.from_config(f"low_precision({inner}, bits=8)")
    shapes = [(9000,), (21, 13), (40,)]
    start, cpu = normal(0, shapes, "float32"), Run(rule, *normal(0, shapes, "float32"))
    device = GpuRun(rule, *start, layouts=[shifted, transposed, sliced])
    for seed in range(1, 5):
        grads = normal(seed, shapes, "float32")
        grads[2][0] = np.nan if seed == 3 and "guard" in inner else 0
        cpu.step(*grads), device.step(*grads)
    for ours, theirs, first in zip(device.values, cpu.values, start, strict=True):
        assert np.linalg.norm(ours - theirs) < 2e-3 * np.linalg.norm(theirs - first)
    found, wanted = (optrules.state_dict(x) for x in (device.optimizer, cpu.updates))
    assert all((found[x] == wanted[x]).mean() > 0.99 for x in wanted if ":blocks" in x)


def test_float16_parameters_round_as_on_the_cpu():
    start, g = normal(0, [(999,)] * 2, "float16")
    start[:300] /= 1e4
    rule, p = sgd(learning_rate=1e-5), DeviceArray(start)
    gpu.Optimizer(rule, [p]).step([DeviceArray(g)])
    optrules.Optimizer(rule, start).step(g)
    assert (p.get() == start).mean() > 0.99


def test_many_tensors_each_keep_their_own_count():
    params, grads = ([ones(3) for _ in range(12)] for _ in range(2))
    optimizer = gpu.Optimizer(adam(learning_rate=0.01), params)
    for first in range(12):
        optimizer.step([None] * (11 - first) + grads[11 - first :])
    assert_close([p.get()[0] for p in params], list(1 - 0.01 * np.arange(1, 13)), 1e-7)


def test_interleaved_parameters_do_not_overlap():
    both = ones(6)
    params = [viewed(both, offset, shape=(3,), strides=(16,)) for offset in (0, 8)]
    gpu.Optimizer(SGD, params).step([ones(3), DeviceArray(np.full(3, 2.0))])
    assert_close(both.get(), np.array([0.9, 0.8] * 3))


def test_a_thousand_tensors():
    values = normal(0, [1 + i % 5 for i in range(1000)], "float32")
    assert_close(GpuRun(SGD, *values).step(*values), [0.9 * x for x in values], 1e-6)


def test_rates_that_change():
    rate, mask = pytensor.shared(0.1), pytensor.shared(np.array([1.0, 0]), shape=(2,))

    @rule
    def masked(p, g, state, t, *, learning_rate=1):
        return -learning_rate * mask * g

    run = GpuRun(masked(learning_rate=2 * rate), [1, 1])
    assert_close(run.step([1, 1]), [0.8, 1])
    rate.set_value(0.05), mask.set_value(np.array([0.0, 1]))
    assert_close(run.step([1, 1]), [0.8, 0.9])
    with pytest.raises(TypeError, match="Both must be plain numbers"):
        run.step([1, 1], learning_rate=0.5)

    run = GpuRun(clip(SGD, 10), 1)
    assert_close([run.step(1, learning_rate=0.5), run.step(1)], [0.5, 0.4])
    with pytest.raises(ValueError, match="learning_rate must be"):
        run.step(1, learning_rate=-1)

    run = GpuRun(nan_guard(sgd(learning_rate=lambda k: 0.1 * 0.5**k)), 1)
    assert_close([run.step(g) for g in (1, np.inf, 1)], [0.9, 0.9, 0.85])
    with pytest.raises(TypeError, match="symbolic input rate"):
        GpuRun(sgd(learning_rate=pt.dscalar("rate")), 1)


def test_the_loss_as_a_number_or_on_the_device():
    @rule
    def by_loss(p, g, state, t, *, loss):
        return -loss * g

    run = GpuRun(clip(by_loss), 1)
    losses = [0.5, DeviceArray(np.float32(0.25)), DeviceArray([0.125]), np.float32(0.0625)]
    assert [run.step(1, loss=loss) for loss in losses] == [0.5, 0.25, 0.125, 0.0625]
    for loss in (None, "1", ones(2), DeviceArray(1)):
        with pytest.raises(TypeError, match="loss"):
            run.step(1, loss=loss)


def test_patience_raises_later_and_nothing_moves_meanwhile():
    p, good, bad = ones(3), ones(3), DeviceArray(np.full(3, np.nan))
    optimizer = gpu.Optimizer(nan_guard(SGD, patience=1), [p])

    def run_out():
        for g in (good, bad, bad, good, good):
            optimizer.step([g])
        optimizer.synchronize()

    with pytest.raises(FloatingPointError, match="patience=1"):
        run_out()
    assert_close(p.get(), 0.9)
    optimizer.step([good]), optimizer.step([bad]), optimizer.step([bad])
    assert_close(p.get(), 0.8)
    with pytest.raises(FloatingPointError):
        optimizer.step([good])
    assert_close(p.get(), 0.8)


def test_shared_variables_are_copied_there_and_back():
    shapes, made = [(3, 4), (), (0,)], clip(nan_guard(adam, patience=0))
    plain = Run(made, *normal(0, shapes, "float32"), fused=False)
    params = [pytensor.shared(x) for x in normal(0, shapes, "float32")]
    optimizer = gpu.Optimizer(made, params)
    for seed in (1, 2, 3):
        grads = [np.asfortranarray(x).reshape(x.shape) for x in normal(seed, shapes, "float32")]
        optimizer.step(dict(zip(params, grads, strict=True)))
        assert_close([p.get_value() for p in params], plain.step(*grads), 1e-5)
        for each in (params, plain.params):
            each[1].set_value(np.float32(seed))
    before = [p.get_value() for p in params]
    for grads, error in [
        ([np.ones((3, 4)), 1, []], "#0 has dtype float64"),
        ([before[0][:1], 1, []], r"#0 has shape \(1, 4\)"),
        ([before[0], "1", []], "#1 is a str"),
        ([before[0], np.nan, []], "patience"),
    ]:
        with pytest.raises((TypeError, ValueError, FloatingPointError), match=error):
            optimizer.step(grads)
    assert_close([p.get_value() for p in params], before, 0)


def test_bad_parameters_are_named():
    w = ones(4)
    for params, error in [
        ([], "params is empty"),
        ({"w": np.ones(3)}, "w is in main memory, with no __cuda_array_interface__"),
        ([w, pytensor.shared(1.0, "b")], "b is a .* only shared variables"),
        ({"w": DeviceArray(np.ones(2, "int16"))}, "w has dtype int16"),
        ({"w": viewed(w, typestr=">f8")}, "w has dtype >f8"),
        ({"w": viewed(w, data=(w.address, True))}, "w is read-only"),
        ({"w": viewed(w, mask=w)}, "w has a mask"),
        ({"w": viewed(w, 4, shape=(2,))}, "w has elements that do not start at multiples of 8"),
        ({"w": viewed(w, strides=(0,))}, "w has elements that share memory"),
        ({"w": w, "v": w}, "w shares memory with parameter v"),
        ({"w": w, "v": viewed(w, 24, shape=(1,))}, "w shares memory with parameter v"),
        ({"w": viewed(w, data=(np.ones(4).ctypes.data, False))}, "CUDA does not know"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            gpu.Optimizer(SGD, params)


def test_bad_gradients_are_named_and_change_nothing():
    run, good = GpuRun(adam, np.ones(3), np.ones((2, 3))), ones(3)
    run.step(np.ones(3), np.ones((2, 3)))
    before = run.bits()
    for grads, error in [
        ([good], "1 gradients for 2 parameters"),
        ({"a": good}, "no gradient for parameter b"),
        ({"a": good, "b": ones(2, 3), "c": good}, "gradient for c, which is not one"),
        (run.params, r"(\w) shares memory with the gradient of \1"),
        ([good, 1.0], "gradient of b is a float"),
        ([good, np.ones((2, 3))], "gradient of b is in main memory"),
        ([good, ones(1, 3)], r"gradient of b has shape \(1, 3\)"),
        ([good, DeviceArray(np.ones((2, 3), "float32"))], "gradient of b has dtype float32"),
        ([viewed(run.params[1], shape=(3,)), ones(2, 3)], "b shares memory with the gradient of a"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            run.optimizer.step(grads)
        assert run.bits() == before
    with pytest.raises(TypeError, match="stream must be"):
        run.optimizer.step([good, ones(2, 3)], stream="default")


@pytest.mark.parametrize(("made", "passes"), [(adam, 1), (clip(nan_guard(adam)), 2)])
def test_launches_and_passes_do_not_grow_with_the_tensors(fake, made, passes):
    counts = set()
    for number in (2, 40):
        params, grads = ([ones(9000) for _ in range(number)] for _ in range(2))
        optimizer = gpu.Optimizer(made, params)
        optimizer.step(grads)
        fake.launches.clear()
        optimizer.step(grads)
        assert len(set(fake.launches)) == len(fake.launches)
        counts.add(len(fake.launches))
        stages = optrules.plan.stages.plan(optimizer._step.flow).stages
        assert sum(any(loop.shape == (9000,) for loop in stage) for stage in stages) == passes
    assert len(counts) == 1


def test_a_step_never_waits_or_compiles(fake):
    p, grads = ones(5), [DeviceArray(np.full(5, x)) for x in (1.0, np.nan, 2.0)]
    optimizer = gpu.Optimizer(clip(nan_guard(SGD, patience=2), 100), [p])
    fake.waits.clear(), fake.compiled.clear()
    for g, rate in zip(grads, (0.1, 0.2, 0.3), strict=True):
        optimizer.step([g], learning_rate=rate)
    assert not fake.waits
    gpu.Optimizer(clip(nan_guard(sgd(learning_rate=1), patience=2), 100), [p])
    assert not fake.compiled
    assert_close(p.get(), 0.3)


@pytest.mark.parametrize("named_by", ["parameter", "gradient", "step"])
def test_other_streams_are_kept_in_order(fake, named_by):
    p = ones(2, stream=55 if named_by == "parameter" else None)
    g = ones(2, stream=55 if named_by == "gradient" else 1)
    optimizer = gpu.Optimizer(SGD, [p])
    for size in (2.0, 3.0):
        fake.write(g.address, np.full(2, size).tobytes(), stream=55)
        optimizer.step([g], stream=55 if named_by == "step" else None)
    assert_close(np.frombuffer(fake.read(p.address, 16, stream=55)), 0.5)


def test_a_gradient_that_names_no_stream_lives_until_its_step_is_done(fake):
    optimizer, g = gpu.Optimizer(SGD, [ones(2)]), ones(2)
    alive = weakref.ref(g)
    optimizer.step([g])
    del g
    assert alive()
    optimizer.synchronize()
    assert not alive()


def test_memory_is_freed_from_any_thread(fake):
    p = ones(2)
    gc.collect()
    before = set(fake.homes)
    optimizers = [gpu.Optimizer(adam, [p])]
    with ThreadPoolExecutor() as pool:
        pool.submit(optimizers.clear).result()
    assert set(fake.homes) == before


@pytest.mark.parametrize("on_host", [False, True])
def test_averaged(on_host):
    start = np.ones((2, 3))
    p = pytensor.shared(start) if on_host else DeviceArray(start, transposed)
    g, value = (start, p.get_value) if on_host else (ones(2, 3), p.get)
    optimizer = gpu.Optimizer(optrules.ema(SGD, 0.5), [p])
    for average, live in [(1, 1), (0.9, 0.9), (2.5 / 3, 0.8)]:
        with optrules.averaged(optimizer):
            assert_close(value(), average)
        assert_close(value(), live)
        optimizer.step([g])


def test_a_checkpoint_moves_to_the_gpu_and_back(tmp_path):
    made, path = clip(nan_guard(optrules.accumulate(optrules.nadam, 2))), tmp_path / "run"
    shapes = [(3, 5), (), (0, 2), (4, 1, 2), (7,)]
    whole, first, last = (Run(made, *normal(0, shapes)) for _ in range(3))
    middle = GpuRun(made, *normal(99, shapes), layouts=[transposed, shifted, sliced, sliced])
    for part, run in enumerate([first, middle, last]):
        holder = getattr(run, "optimizer", None) or run.updates
        if part:
            optrules.load(path, holder)
        for seed in range(3 * part, 3 * part + 3):
            grads = normal(seed, shapes)
            grads[4][0] = np.nan if seed == 4 else 1
            run.step(*grads), whole.step(*grads)
        optrules.save(path, holder)
    assert_close(last.values, whole.values)
    found = optrules.metrics(middle.optimizer)
    assert (found["step"], found["skipped"], found["bad_gradients"]) == (2, 1, ["e"])
    optrules.reset(middle.optimizer)
    assert (middle.state("nadam.product") == 1).all()
    assert not middle.state("nadam.m").any()


def test_positions_past_32_bits(fake, monkeypatch):
    size = 2**32 + 5
    memory = [fake.mapped(4 * size) for _ in range(2)]
    p, g = (np.frombuffer(x, "float32") for x in memory)
    g[-8200:] = 1
    arrays = [
        viewed(ones(1), shape=(size,), typestr="<f4", data=(x.address, False)) for x in memory
    ]
    monkeypatch.setattr(fake, "last_blocks", 4)  # The last two count the step.
    optimizer = gpu.Optimizer(sgd(learning_rate=1), arrays[:1])
    optimizer.step(arrays[1:])
    optimizer.synchronize()
    assert p[-8200:].tolist() == [0] * 3 + [-1] * 8197


def test_the_device_is_that_of_the_parameters(fake):
    p = ones(2, ordinal=1)
    optimizer = gpu.Optimizer(SGD, [p])
    optimizer.step([ones(2, ordinal=1)])
    with pytest.raises(
        ValueError, match="gradient of #0 is on GPU 0, but the optimizer is on GPU 1"
    ):
        optimizer.step([ones(2)])
    assert_close(p.get(), 0.9)
    fake.homes[p.address] = (16, 12345, 1)
    with pytest.raises(ValueError, match="autoprimaryctx"):
        gpu.Optimizer(SGD, [p])


def test_out_of_memory(fake, monkeypatch):
    p = ones(5000)
    monkeypatch.setattr(fake, "free_bytes", 30_000)
    with pytest.raises(MemoryError, match="needs 40,000 more bytes, and 30,000 are free"):
        gpu.Optimizer(adam, [p])
    assert (p.get() == 1).all()


@pytest.mark.parametrize(
    "missing", ["no NVIDIA driver", "no GPU", "error 34", "need NVRTC", "sm_61"]
)
def test_each_missing_piece_has_its_own_error(fake, monkeypatch, missing):
    def no_library():
        raise OSError("libcuda.so.1: cannot open shared object file")

    def no_compiler():
        raise ImportError("The CUDA kernels need NVRTC.")

    if missing == "no NVIDIA driver":
        monkeypatch.setattr(driver.bindings, "library", no_library)
    elif missing == "need NVRTC":
        monkeypatch.setattr(driver.nvrtc, "targets", no_compiler)
    elif missing == "sm_61":
        monkeypatch.setattr(fake, "capability", (6, 1))
    else:
        monkeypatch.setattr(fake, "status", 100 if missing == "no GPU" else 34)
    assert gpu.available() is False
    w = pytensor.shared(np.ones(2))
    with pytest.raises((ImportError, RuntimeError), match=missing):
        gpu.Optimizer(adam, [w])
    assert (w.get_value() == 1).all()


def test_the_advice_for_a_missing_nvrtc_needs_no_clone(monkeypatch):
    pathfinder = pytest.importorskip("cuda.pathfinder")

    def find_none(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", find_none)
    with pytest.raises(ImportError, match="pip install nvidia-cuda-nvrtc,"):
        driver.nvrtc._library.__wrapped__()


def test_a_jax_array_is_not_read_before_it_is_computed(fake, monkeypatch):
    class Array(DeviceArray):
        """JAX computes it on a stream that it does not name."""

        def __init__(self, value):
            super().__init__(np.full(np.shape(value), np.nan))
            fake.write(self.address, np.asarray(value).tobytes(), stream=99)

        def block_until_ready(self):
            fake.streams[99].run()

    @rule
    def by_loss(p, g, state, t, *, loss):
        return -loss * g

    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=Array))
    p = ones(2)
    optimizer = gpu.Optimizer(by_loss, [p])
    optimizer.step([Array([1.0, 2])], loss=0.5), optimizer.synchronize()
    optimizer.step([ones(2)], loss=Array(0.25))
    assert p.get().tolist() == [0.25, -0.25]


def test_shared_variables_keep_their_arrays_and_must_not_overlap():
    array = np.ones(2)
    a, b = (pytensor.shared(array, name, borrow=True) for name in "ab")
    gpu.Optimizer(SGD, [a]).step([np.ones(2)])
    assert_close(array, 0.9)
    with pytest.raises(ValueError, match="a and b share memory"):
        gpu.Optimizer(SGD, [a, b])


def test_a_missing_gradient_leaves_its_parameter_and_state_alone():
    params = {"a": DeviceArray(np.ones((2, 3)), transposed), "b": ones(2)}
    optimizer = optrules.Optimizer(clip(sgd(learning_rate=1, momentum=0.5), 5), params)
    optimizer.step([DeviceArray(np.full((2, 3), 0.5), sliced), None])
    before = optrules.state_dict(optimizer)
    optimizer.step([None, DeviceArray([6.0, 8])])
    after = optrules.state_dict(optimizer)
    assert all(np.array_equal(after[x], before[x]) for x in after if x == "a" or "[a]" in x)
    assert_close([after["a"], after["b"]], [0.5, [-2, -3]])


def test_a_dense_layout_that_all_share_takes_the_vectorized_path(monkeypatch):
    records, record = [], grid._record
    monkeypatch.setattr(grid, "_record", lambda *x: records.append(record(*x)) or records[-1])
    run = GpuRun(clip(adam), np.ones((4, 5, 6)), layouts=[transposed])
    run.step(np.ones((4, 5, 6)), layouts=[transposed])
    contiguous = len(grid.Tiling._fields)
    assert [x[contiguous] for x in records if x[1] == 120] == [True, True]


def test_matrix_products_go_to_cupy_for_its_arrays(fake, monkeypatch):
    class Copy(np.ndarray):
        def __setitem__(self, index, value):
            used.append("stored")
            fake.write(self.address, np.asarray(value, self.dtype).tobytes())

    def asarray(described):
        form = described.__cuda_array_interface__
        data = fake.read(form["data"][0], 8 * np.prod(form["shape"]))
        copy = Copy(form["shape"], form["typestr"], data, 0, form["strides"])
        copy.address = form["data"][0]
        return copy

    used, cuda = [], SimpleNamespace(Device=nullcontext, Stream=SimpleNamespace(null=nullcontext()))
    cupy = SimpleNamespace(ndarray=DeviceArray, cuda=cuda, asarray=asarray, reshape=np.reshape)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    start, g = normal(0, [(3, 4), (3, 4)])
    assert_close(GpuRun(optrules.muon, start).step(g), Run(optrules.muon, start).step(g))
    assert used == ["stored"]
