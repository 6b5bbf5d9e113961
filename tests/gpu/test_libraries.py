"""Other libraries' arrays. Those that take `hardware` need a real GPU."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from fake_cuda import Allocation
from harness import assert_close, assert_same_steps, normal
from on_device import DeviceArray

import optrules
from optrules import adam, clip, gpu, sgd
from optrules.arrays import on_cuda
from optrules.arrays.torch_device import TorchDevice
from optrules.arrays.views import fingerprints, view_of

SGD = sgd(learning_rate=0.1)


@pytest.mark.needs_torch
def test_a_torch_tensor_that_changes_in_place_is_noticed():
    torch = pytest.importorskip("torch")
    x = torch.nn.Parameter(torch.ones(4, 4))
    for change in (torch.t, torch.Tensor.double, torch.clone, lambda data: data[:2]):
        before, old = fingerprints([x]), x.data
        assert fingerprints([x]) == before
        x.data = change(old)
        assert fingerprints([x]) != before


@pytest.fixture
def like_torch(fake, monkeypatch):
    """The parts of torch's CUDA interface that a step uses. Its current device is 0."""
    state = SimpleNamespace(device=0, stream=0, allocated=[], recorded=[], changed=[])
    state.is_capturing = False

    class Tensor(DeviceArray):
        dtype, shape, layout = "float64", (5,), "torch.strided"
        stride = get_device = lambda self: 1

        def storage_offset(self):
            return 0

        def is_neg(self):
            return False

        def data_ptr(self):
            return self.address

    @contextmanager
    def device(ordinal):
        before, state.device, depth = state.device, ordinal, len(fake.contexts)
        assert not depth or before == ordinal
        yield
        state.device = before

    def zeros(size, dtype, device):
        memory = Allocation(fake, size)
        fake.write(memory.address, bytes(size), state.stream or 1)
        state.allocated.append(size)
        return SimpleNamespace(data_ptr=lambda: memory.address, record_stream=state.recorded.append)

    cuda = SimpleNamespace(
        device=device,
        current_stream=lambda: SimpleNamespace(cuda_stream=state.stream),
        is_current_stream_capturing=lambda: state.is_capturing,
    )
    autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=state.changed.extend))
    module = SimpleNamespace(
        Tensor=Tensor, cuda=cuda, zeros=zeros, uint8="uint8", autograd=autograd
    )
    monkeypatch.setitem(sys.modules, "torch", module)
    monkeypatch.setattr(on_cuda, "torch_device", TorchDevice)
    return state, Tensor


def test_torchs_tensors_step_on_its_current_stream_and_in_its_memory(fake, like_torch):
    state, tensor = like_torch
    p, g = tensor(np.zeros(5)), tensor(np.ones(5))
    fake.waits.clear()
    optimizer = optrules.Optimizer(sgd(learning_rate=1, momentum=0.5), [p])
    assert state.allocated and "mem_alloc" not in dict(fake.waits)
    optimizer.step([g])
    state.stream, queued = 7, len(fake.streams[1].work)
    fake.write(g.address, np.full(5, 3.0).tobytes(), stream=99)
    fake.queue(fake.streams[1].run, 7), fake.queue(fake.streams[99].run, 7)
    optimizer.step([g])
    assert len(fake.streams[1].work) == queued and state.recorded
    assert_close(np.frombuffer(fake.read(p.address, 40, stream=7)), -4.5)


def test_torchs_tensors_may_be_on_another_device_than_its_current_one(like_torch):
    state, tensor = like_torch
    p, g = tensor(np.ones(5), ordinal=1), tensor(np.ones(5), ordinal=1)
    optrules.Optimizer(SGD, [p]).step([g])
    assert_close(p.get(), 0.9)
    assert state.device == 0


def test_torchs_gradients_may_move_between_steps(like_torch):
    state, tensor = like_torch
    p, grads = tensor(np.ones(5)), [tensor(np.full(5, x)) for x in (1.0, 2.0)]
    optimizer = gpu.Optimizer(SGD, [p])
    for g in (*grads, *grads):
        optimizer.step([g])
    assert_close(p.get(), 0.4)
    assert state.changed == [p] * 4


def test_a_step_inside_a_cuda_graph_is_refused_and_changes_nothing(like_torch):
    state, tensor = like_torch
    p, g = tensor(np.ones(5)), tensor(np.ones(5))
    optimizer, state.is_capturing = gpu.Optimizer(SGD, [p]), True
    with pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step([g])
    state.is_capturing = False
    optimizer.step([g])
    assert_close(p.get(), 0.9)


def test_an_array_with_no_memory_is_named():
    described = {"shape": (3,), "typestr": "<f4", "data": (0, False), "version": 3}
    with pytest.raises(TypeError, match=r"no memory of its own.*DTensors"):
        view_of(SimpleNamespace(__cuda_array_interface__=described), "w")


def test_pycuda(hardware):
    pytest.importorskip("pycuda.autoprimaryctx")
    from pycuda import gpuarray

    start, g = normal(0, [(5, 7), (5, 7)])
    p = gpuarray.to_gpu(start)
    gpu.Optimizer(SGD, [p]).step([gpuarray.to_gpu(np.asfortranarray(g))])
    assert_close(p.get(), start - 0.1 * g)


@pytest.mark.needs_torch
def test_torch_trains_as_with_its_own_adam(hardware):
    torch = pytest.importorskip("torch")
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.Tanh()).cuda().double()
        models.append(model.to(memory_format=torch.channels_last))
    ours, theirs = (
        gpu.Optimizer(adam, models[0].parameters()),
        torch.optim.Adam(models[1].parameters()),
    )
    x = torch.randn(4, 3, 8, 8, device="cuda", dtype=torch.float64)
    for _ in range(20):
        for model in models:
            model.zero_grad()
            model(x).square().mean().backward()
        ours.step([p.grad for p in models[0].parameters()])
        theirs.step()
    assert_close(*([p.detach().cpu().numpy() for p in m.parameters()] for m in models), 1e-7, 1e-9)


def test_cupy_on_a_stream_of_its_own(hardware):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        p, g = cupy.zeros(2**24), cupy.zeros(2**24)
        optimizer = gpu.Optimizer(SGD, [p])
        for _ in range(20):
            g += 1
            optimizer.step([g])
            p *= 2
        found = [float(p.min()), float(p.max())]
    assert_close(found, [-0.1 * sum(k * 2 ** (21 - k) for k in range(1, 21))] * 2)


def test_a_tensor_past_2_to_the_31(hardware):
    torch = pytest.importorskip("torch")
    size = 2**31 + 1
    if torch.cuda.mem_get_info()[0] < 10 * size:
        pytest.skip("this needs 22 GB free on the GPU")
    p, g = torch.zeros(size, device="cuda"), torch.ones(size, device="cuda")
    gpu.Optimizer(clip(SGD), [p]).step([g])
    assert_close([float(p.min()), float(p.max())], [-0.1 / size**0.5] * 2, 1e-5)


def test_out_of_memory(hardware):
    one = DeviceArray(np.ones(1))
    with pytest.raises(MemoryError, match="out of memory"), one._device.current():
        one._device.allocate(2**42)


@pytest.mark.parametrize(
    "name", ["low_precision(adamw)", "muon", "soap", "gradient_noise(adam, seed=0)"]
)
@pytest.mark.needs_torch
def test_the_torch_class_follows_its_model_to_the_gpu(hardware, name):
    torch = pytest.importorskip("torch")
    ends = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(6, 6).double(), torch.randn(9, 6).double()
        optimizer = optrules.torch.Optimizer(optrules.from_config(name), model.parameters())
        for where in ("cpu", device, device):
            model.to(where).zero_grad()
            model(x.to(where)).square().mean().backward()
            optimizer.step()
        ends.append([p.detach().cpu().numpy() for p in model.parameters()])
    assert_close(*ends, 1e-5, 1e-6)


@pytest.mark.needs_torch
def test_a_step_follows_torchs_work_from_stream_to_stream(hardware):
    torch = pytest.importorskip("torch")
    p = torch.zeros(2**24, device="cuda", requires_grad=True)
    optimizer = optrules.torch.Optimizer(sgd, [p], lr=1, momentum=0.5)
    torch.cuda.synchronize()
    for size in (1.0, 2.0, 3.0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            p.grad = torch.full_like(p, size)
            optimizer.step(), optimizer.zero_grad()
    torch.cuda.synchronize()
    assert p.unique().tolist() == [-(1 + 2.5 + 4.25)]


@pytest.mark.needs_torch
def test_a_step_is_refused_inside_a_cuda_graph_and_works_after_a_replay(hardware):
    torch = pytest.importorskip("torch")
    p = torch.zeros(3, device="cuda", requires_grad=True)
    optimizer, p.grad = optrules.torch.Optimizer(SGD, [p]), torch.zeros_like(p)
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        p.grad += 1
        with pytest.raises(RuntimeError, match="CUDA graph"):
            optimizer.step()
    for _ in range(2):
        graph.replay(), optimizer.step()
    assert_close(p.tolist(), [-0.3] * 3, 1e-6)


@pytest.mark.parametrize("name", ["muon", "soap(every=2)", "gradient_noise(adam, seed=0)"])
def test_cupy_does_the_array_functions_with_gradients_from_jax(hardware, name):
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    rule, (start, *grads) = optrules.from_config(name), normal(0, [(6, 6)] * 5, "float32")
    on_host, on_gpu = start.copy(), cupy.asarray(start)
    optimizers = optrules.Optimizer(rule, [on_host]), gpu.Optimizer(rule, [on_gpu])
    for g in grads:
        optimizers[0].step([g]), optimizers[1].step([jax.numpy.asarray(g) + 0])
    assert_same_steps([on_gpu.get()], [on_host], [start], 1e-2)
