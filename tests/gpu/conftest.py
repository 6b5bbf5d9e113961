"""These tests run on the stand-in for a GPU, or with `--hardware` on a real one."""

import shutil
import sys
import zlib
from types import SimpleNamespace

import pytest
from fake_cuda import FakeGpu
from fake_xla import run_callbacks_on


@pytest.fixture(scope="session")
def _stand_in(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("there is no g++ to build the stand-in for a GPU")
    return FakeGpu(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def fake(request, monkeypatch):
    """Puts the stand-in where pycuda and the driver would be."""
    if request.config.getoption("hardware"):
        pytest.skip("this looks inside the stand-in for a GPU")
    gpu = request.getfixturevalue("_stand_in")
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=gpu.driver))
    monkeypatch.setitem(sys.modules, "pycuda.driver", gpu.driver)
    # Half of the tests go through pycuda, and half straight to the driver.
    by_name = zlib.crc32(request.node.name.encode()) % 2
    gpu.install(monkeypatch.setattr, with_pycuda=getattr(request, "param", by_name))
    for log in (gpu.waits, gpu.launches, gpu.compiled):
        log.clear()
    yield gpu
    assert not gpu.contexts


@pytest.fixture
def cuda(request):
    """A GPU of either kind."""
    if not request.config.getoption("hardware"):
        request.getfixturevalue("fake")


@pytest.fixture
def jax_on_cuda(request, monkeypatch):
    jax = pytest.importorskip("jax")
    if not request.config.getoption("hardware"):
        run_callbacks_on(request.getfixturevalue("fake"), monkeypatch)
    elif jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA plugin")


@pytest.fixture
def hardware(request):
    if not request.config.getoption("hardware"):
        pytest.skip("this needs a GPU: see scripts/gpu")
