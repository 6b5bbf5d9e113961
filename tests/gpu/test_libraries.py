"""Other libraries' arrays. All but the first test need a real GPU."""

import numpy as np
import pytest
from harness import assert_close, normal
from on_device import DeviceArray

import optrules
from optrules import adam, clip, gpu, sgd
from optrules.arrays.views import fingerprints

SGD = sgd(learning_rate=0.1)


@pytest.mark.needs_torch
def test_a_torch_tensor_that_changes_in_place_is_noticed():
    torch = pytest.importorskip("torch")
    x = torch.nn.Parameter(torch.ones(4, 4))
    for change in (torch.t, torch.Tensor.double, torch.clone, lambda data: data[:2]):
        before, old = fingerprints([x], moving=False), x.data
        assert fingerprints([x], moving=False) == before
        x.data = change(old)
        assert fingerprints([x], moving=False) != before


def test_pycuda(hardware):
    import pycuda.autoprimaryctx  # noqa: F401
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
