"""Compile time, step time and memory at real size: python benchmarks/networks.py [section ...]"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytensor
from contenders import arrays, bare_rule, optrules_rule, pytensor_step
from timing import peak_memory, race, report

import optrules
from optrules.rules.muon import _orthogonalized

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from encoder import VOCABULARY, Encoder

RECIPE = (
    "ema(nan_guard(accumulate(clip(weight_decay(adam(lr=warmup(linear(1e-4, 0, 1000), 100)), 0.01, "
    "exclude=['*.bias', '*LayerNorm*'])), 2)))"
)
SGD = "hand-written SGD"


def encoder_step(name: str, mode: str) -> Callable[[], object]:
    model, rng = Encoder(), np.random.default_rng(0)
    if name == SGD:
        updates = bare_rule(pytensor.grad(model.loss, model.params), model.params)
    else:
        updates = optrules.from_config(RECIPE if name == "the recipe" else name)(
            model.loss, model.params
        )
    step = pytensor.function(model.inputs, model.loss, updates=updates, mode=mode)
    ids = rng.integers(VOCABULARY, size=(8, 32), dtype="int32")
    batch = ids, np.ones((8, 32), "float32"), np.arange(8, dtype="int32")
    # JAX returns before it has finished.
    return lambda: (step(*batch), np.asarray(model.params[0].get_value(borrow=True)))


def small_tensors(name: str, count: int) -> Callable[[], object]:
    rule = bare_rule if name == SGD else optrules.get(name)
    return pytensor_step(rule, [(32, 32), (32,)] * (count // 2), "CVM")


def serve(pipe: Any, build: Callable[..., Any], *args: Any) -> None:
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    (step := build(*args))()
    pipe.send(time.perf_counter() - start)
    while pipe.recv():
        step()
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 0.15 or calls < 2:
            step()
            calls += 1
        pipe.send(elapsed / calls)
    pipe.send(peak_memory() / 1e9)


def compare(title: str, build: Callable[..., Any], cases: dict[str, Any], rounds: int = 7) -> None:
    """Each case compiles alone, in a new process with an empty cache. Then they take turns."""
    context, pipes, compiles = multiprocessing.get_context("spawn"), [], []
    with tempfile.TemporaryDirectory() as folder:
        for number, args in enumerate(cases.values()):
            ours, theirs = context.Pipe()
            flags = f"floatX=float32,base_compiledir={folder}/{number}"
            with mock.patch.dict(os.environ, PYTENSOR_FLAGS=flags):
                context.Process(target=serve, args=(theirs, build, *args), daemon=True).start()
            theirs.close()
            pipes.append(ours)
            compiles.append(ours.recv())
        turns = [[pipe.send(True) or pipe.recv() for pipe in pipes] for _ in range(rounds)]
        peaks = [pipe.send(False) or pipe.recv() for pipe in pipes]
    steps = np.median(turns, axis=0)
    print(f"\n{title:<26}{'cold compile':>20}{'step':>22}{'peak memory':>14}")
    for name, seconds, step, peak in zip(cases, compiles, steps, peaks, strict=True):
        print(
            f"  {name:<24}{seconds:>10.1f} s {seconds / compiles[0]:>7.2f}"
            f"{step * 1e3:>11.3f} ms {step / steps[0]:>7.2f}{peak:>11.2f} GB",
            flush=True,
        )


def jax() -> None:
    compare("JAX mode", encoder_step, {x: (x, "JAX") for x in (SGD, "adamw", "the recipe")}, 15)


def numba() -> None:
    names = (SGD, "the recipe", "muon", "soap")
    compare("Numba mode", encoder_step, {x: (x, "NUMBA") for x in names}, 5)


def c() -> None:
    cases = {f"{SGD}, 100": (SGD, 100)} | {f"adamw, {n}": ("adamw", n) for n in (100, 300, 1000)}
    compare("C mode, small tensors", small_tensors, cases)


def calling() -> None:
    shapes = [(32, 32), (32,), (64, 32), (8,)] * 250
    params = [pytensor.shared(x, f"p{i}") for i, x in enumerate(arrays(shapes, 0))]
    grads, start = [p.type() for p in params], time.perf_counter()
    optrules_rule(stack=True)(grads, params)
    print(f"\ncalling clip(nan_guard(adam)) on 1,000 tensors: {time.perf_counter() - start:.1f} s")


def newton_schulz() -> None:
    def plain(x: np.ndarray) -> np.ndarray:
        x = x.T if len(x) > len(x.T) else x
        for _ in range(5):
            square = x @ x.copy().T  # NumPy would notice x @ x.T, and do half the work.
            x = 3.4445 * x + (-4.775 * square + 2.0315 * (square @ square)) @ x
        return x

    values = [p.get_value() for p in Encoder().params if p.ndim == 2]
    matrices = [x / np.linalg.norm(x) for x in values]
    steps = {
        "plain BLAS products": lambda: list(map(plain, matrices)),
        "muon": lambda: [_orthogonalized(np, x, x.shape, 5) for x in matrices],
    }
    report("Newton-Schulz on the encoder", race(steps, count=2))


if __name__ == "__main__":
    sections = {x.__name__: x for x in (jax, numba, c, calling, newton_schulz)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=[[], *sections])
    for section in parser.parse_args().sections or sections:
        sections[section]()
