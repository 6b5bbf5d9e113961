"""`Optimizer` and the torch class beside torch's fused AdamW, and the host's work for a GPU."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from timing import cold, peak_memory, race, report

import optrules
from optrules import adamw, clip, low_precision, nan_guard
from optrules.arrays import on_cuda, views
from optrules.cuda import driver

LARGE, SMALL = [(2000, 1000)] * 8, [(32, 32), (32,)] * 500
STACK, EIGHT_BITS = clip(nan_guard(adamw)), low_precision(adamw, bits=8)


def tensors(shapes: Any, dtype: Any = torch.float32) -> list[torch.Tensor]:
    return [torch.randn(shape).to(dtype) for shape in shapes]


def torch_step(make: Callable[..., Any], shapes: Any, sets: int, dtype: Any = torch.float32) -> Any:
    """Each step finds other tensors as gradients. Setting them is not timed."""
    params = [x.requires_grad_() for x in tensors(shapes, dtype)]
    optimizer, gradients = make(params), cycle([tensors(shapes, dtype) for _ in range(sets)])

    def step() -> float:
        for p, g in zip(params, next(gradients), strict=True):
            p.grad = g
        start = time.perf_counter()
        optimizer.step()
        return time.perf_counter() - start

    return step


def array_step(rule: Any, shapes: Any, sets: int, convert: Any) -> Any:
    optimizer = optrules.Optimizer(rule, list(map(convert, tensors(shapes))))
    gradients = cycle([list(map(convert, tensors(shapes))) for _ in range(sets)])
    return lambda: optimizer.step(next(gradients))


def ours(rule: Any) -> Callable[..., Any]:
    return lambda params: optrules.torch.Optimizer(rule, params)


def theirs(params: Any) -> Any:
    return torch.optim.AdamW(params, fused=True)


def bitsandbytes_8_bits(params: Any) -> Any:
    return import_module("bitsandbytes.optim").AdamW8bit(params)


def torchao_8_bits(params: Any) -> Any:
    return import_module("torchao.optim").AdamW8bit(params)


def lean(params: Any) -> Any:
    return optrules.torch.Optimizer(EIGHT_BITS, params, in_backward=True)


def large() -> None:
    steps = {
        "torch, fused": torch_step(theirs, LARGE, 1),
        "adamw": torch_step(ours(adamw), LARGE, 1),
        "low_precision(adamw)": torch_step(ours(low_precision(adamw)), LARGE, 1),
        "the same, with bits=8": torch_step(ours(EIGHT_BITS), LARGE, 1),
        "that, all in bfloat16": torch_step(ours(EIGHT_BITS), LARGE, 1, torch.bfloat16),
    }
    for name, make in [("bitsandbytes", bitsandbytes_8_bits), ("torchao", torchao_8_bits)]:
        if find_spec(name):
            steps[f"{name}, 8 bits"] = torch_step(make, LARGE, 1)
    report("16 million parameters", race(steps))


def peak_bytes(name: str) -> tuple[float, float]:
    """For each of 201 million parameters: in tensors, and as the rise in the process's memory."""
    make, dtype = CONTENDERS[name]

    def train(width: int, depth: int) -> int:
        layers = (torch.nn.Linear(width, width, False, dtype=dtype) for _ in range(depth))
        model = torch.nn.Sequential(*layers)
        optimizer = make(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(1, width, dtype=dtype)).sum().backward()
            optimizer.step()
        held = [x for p in model.parameters() for x in (p, p.grad, *optimizer.state[p].values())]
        return sum(x.nbytes for x in held if x is not None)

    train(1024, 2)  # So that imports and compilers are not counted.
    before = peak_memory()
    in_tensors, count = train(1024, 192), 1024 * 1024 * 192
    return in_tensors / count, (peak_memory() - before) / count


CONTENDERS = {
    "torch, fused": (theirs, torch.float32),
    "adamw": (ours(adamw), torch.float32),
    "low_precision(adamw)": (ours(low_precision(adamw)), torch.float32),
    "the same, with bits=8": (ours(EIGHT_BITS), torch.float32),
    "that, in bfloat16 and in_backward": (lean, torch.bfloat16),
}


def memory() -> None:
    print("\nPeak bytes for each parameter: in tensors, and in the process")
    for name in CONTENDERS:
        in_tensors, in_process = cold(peak_bytes, name)
        print(f"  {name:<36}{in_tensors:6.2f}{in_process:7.2f}", flush=True)


def small() -> None:
    steps = {
        "torch, fused": torch_step(theirs, SMALL, 3),
        "the torch class": torch_step(ours(adamw), SMALL, 3),
        "Optimizer, on tensors": array_step(adamw, SMALL, 3, torch.as_tensor),
        "Optimizer, on NumPy arrays": array_step(adamw, SMALL, 3, torch.Tensor.numpy),
    }
    report("1,000 tensors, fresh gradients", race(steps))


def first_step(rule: Any, shapes: Any) -> float:
    params, grads = ([np.ones(shape, "float32") for shape in shapes] for _ in range(2))
    start = time.perf_counter()
    optrules.Optimizer(rule, params).step(grads)
    return time.perf_counter() - start


def start() -> None:
    varied = [(1 + i % 25, 1 + i // 25) for i in range(1000)]
    for rule, shapes in [(adamw, SMALL), (STACK, SMALL), (adamw, varied)]:
        seconds = cold(first_step, rule, shapes)
        print(
            f"First step of {rule} on 1,000 tensors of {len(set(shapes))} shapes: {seconds:.1f} s"
        )


def host() -> None:
    """CPU tensors pass for a GPU's. The tests' stand-in takes the launches, and runs none."""
    sys.path.append(str(Path(__file__).parent.parent / "tests/gpu"))
    from fake_cuda import FakeGpu

    with tempfile.TemporaryDirectory() as folder:
        fake = FakeGpu(Path(folder))
        fake.queue = lambda *_: None
        fake.install(setattr)
        interface = property(lambda x: views._on_host(x, ""))
        with (
            mock.patch.object(driver, "home_of", lambda *_: driver.device(0)),
            mock.patch.object(on_cuda, "torch_device", driver.device),
            mock.patch.object(torch.Tensor, "__cuda_array_interface__", interface),
        ):
            steps = {
                "adamw": array_step(adamw, SMALL, 3, torch.as_tensor),
                "the stack": array_step(STACK, SMALL, 3, torch.as_tensor),
                "the stack, by the torch class": torch_step(ours(STACK), SMALL, 3),
            }
            report("The host's work for a GPU", race(steps))


if __name__ == "__main__":
    sections = {x.__name__: x for x in (large, memory, small, start, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=[[], *sections])
    for name in parser.parse_args().sections or sections:
        sections[name]()
