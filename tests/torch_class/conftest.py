"""With `--hardware`, these tests make their tensors on the GPU."""

from functools import partialmethod

import pytest


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    if not request.config.getoption("hardware"):
        yield "cpu"
        return
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "numpy", partialmethod(torch.Tensor.numpy, force=True))
    with torch.device("cuda"):
        yield "cuda"
