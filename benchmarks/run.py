"""Measures optrules beside its peers: python benchmarks/run.py [section ...]"""

import argparse
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytensor
import pytensor.tensor as pt
from contenders import (
    LARGE,
    MANY,
    Step,
    arrays,
    bare_rule,
    contenders,
    memory_loop,
    optrules_rule,
    pymc_rule,
    pytensor_step,
)
from timing import race, report

import optrules

NOT_BOUND_BY_MEMORY = ["lbfgs", "levenberg_marquardt", "muon", "natural_gradient", "soap"]
TINY = [(50,)] * 2
RULES = {
    "bare p - lr*g": lambda: bare_rule,
    "adam": lambda: optrules_rule(stack=False),
    "clip(nan_guard(adam))": lambda: optrules_rule(stack=True),
    "adasecant": lambda: optrules.adasecant,
    "PyMC's adam": lambda: pymc_rule(stack=False),
}


def large() -> None:
    for stack in (False, True):
        steps = {"memory loop": memory_loop(LARGE)} | contenders(LARGE, stack)
        report("large" + ", stack" * stack, race(steps))


def many() -> None:
    # No stack here: the peers' takes many minutes to compile for this many tensors.
    report("many", race(contenders(MANY, stack=False)))


def tiny() -> None:
    report("tiny", race(contenders(TINY, stack=False)))


def rules() -> None:
    print(f"\n{'each rule on large':<34}{'slots':>6}{'mean':>12}   ratio to its memory loop")
    for name in (x for x in optrules.names() if x not in NOT_BOUND_BY_MEMORY):
        rule = partial(optrules.get(name), loss=pytensor.shared(1.0))
        step: Any = pytensor_step(rule, LARGE)
        sizes = [x.get_value(borrow=True).size for x in step.get_shared()]
        slots = sum(size for size in sizes if size > 2e6) // sum(map(math.prod, LARGE))
        rounds = race({"loop": memory_loop(LARGE, slots), name: step}, count=10)
        low, high = np.quantile(rounds[name] / rounds["loop"], [0.25, 0.75])
        ratio = f"{rounds[name].mean() / rounds['loop'].mean():.2f} ({low:.2f} to {high:.2f})"
        print(f"  {name:<32}{slots:>6}{rounds[name].mean() * 1e3:>9.2f} ms   {ratio}", flush=True)


def sparse() -> None:
    steps = {
        "sparse_rows(adam)": embedding_step(1_000_000, optrules.sparse_rows),
        "a table a tenth the size": embedding_step(100_000, optrules.sparse_rows),
        "that many rows of the large one": embedding_step(1_000_000, optrules.sparse_rows, 100_000),
        "inside clip(nan_guard(...))": embedding_step(
            1_000_000, lambda *args: optrules.clip(optrules.nan_guard(optrules.sparse_rows(*args)))
        ),
        "dense adam": embedding_step(1_000_000, lambda rule, _: rule),
    }
    report("1,000,000 x 64, 256 rows", race(steps))
    tracemalloc.start()
    steps["sparse_rows(adam)"]()
    print(f"  a sparse step allocates at most {tracemalloc.get_traced_memory()[1] / 1e3:.0f} kB")
    tracemalloc.stop()


def embedding_step(length: int, wrap: Callable[..., Any], used: int | None = None) -> Step:
    table, rows = pytensor.shared(*arrays([(length, 64)], 0), borrow=True), pt.lvector("rows")
    loss = (table[rows] ** 2).sum()
    updates = wrap(optrules.adam, {table: rows})(loss, [table])
    step = pytensor.function([rows], [], updates=updates, mode="NUMBA")
    batches = cycle(np.random.default_rng(0).integers(used or length, size=(20_000, 256)))
    return lambda: step(next(batches))


def cold_compile() -> None:
    print("\ncold compile of many, Numba: building, compiling and the first call")
    seconds = {}
    for name in list(RULES)[: None if find_spec("pymc") else -1]:
        with (
            tempfile.TemporaryDirectory() as empty_cache,
            mock.patch.dict(os.environ, PYTENSOR_FLAGS=f"base_compiledir={empty_cache}"),
        ):
            seconds[name] = in_new_process(first_step_seconds, name)
        ratio = seconds[name] / seconds["bare p - lr*g"]
        print(f"  {name:<32}{seconds[name]:>10.1f} s   {ratio:.2f}", flush=True)


def training() -> None:
    steps = {"optrules adam": network_step(optrules.adam)}
    if find_spec("pymc"):
        steps["PyMC adam"] = network_step(pymc_rule(stack=False))
    report("784-1024-1024-10, batch 32", race(steps, count=100, pause=0))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            report("the same, with one core held", race(steps, count=200, pause=0))
        finally:
            hog.kill()


def memory() -> None:
    print(f"\n{'memory':<34}{'arrays':>12}{'peak beyond':>14}{'in a step':>14}{'step':>12}")
    for name in ("adam", "clip(nan_guard(adam))"):
        for scale in (1, 10):
            held, extra, allocated, seconds = in_new_process(footprint, name, scale)
            label = f"{name}, large x{scale}"
            sizes = f"{held:>9.0f} MB{extra:>11.1f} MB{allocated:>11.1f} kB"
            print(f"  {label:<32}{sizes}{seconds * 1e3:>9.1f} ms", flush=True)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def first_step_seconds(name: str) -> float:
    rule = RULES[name]()
    start = time.perf_counter()
    pytensor_step(rule, MANY)()
    return time.perf_counter() - start


def footprint(name: str, scale: int) -> tuple[float, ...]:
    """MB in arrays, peak resident MB beyond those, peak kB allocated in a step, and seconds."""

    def peak() -> float:
        # Linux only. `getrusage` would include the peak of the process that started this one.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    pytensor_step(RULES[name](), [(2, 2)] * len(LARGE))()  # Loads the compilers.
    before = peak()
    step: Any = pytensor_step(RULES[name](), [(rows * scale, columns) for rows, columns in LARGE])
    seconds = race({name: step})[name].mean()
    held = sum(x.get_value(borrow=True).nbytes for x in step.get_shared()) / 1e6
    tracemalloc.start()
    step()
    _, allocated = tracemalloc.get_traced_memory()
    return held, peak() - before - held, allocated / 1e3, seconds


def network_step(rule: Callable[..., Any]) -> Step:
    sizes = list(pairwise([784, 1024, 1024, 10]))
    weights = [pytensor.shared(w / len(w) ** 0.5) for w in arrays(sizes, 0)]
    biases = [pytensor.shared(np.zeros(width, "float32")) for _, width in sizes]
    x, y = pt.fmatrix("x"), pt.lvector("y")
    hidden = x
    for w, b in zip(weights, biases, strict=True):
        scores = hidden @ w + b
        hidden = pt.maximum(scores, 0)
    loss = -pt.special.log_softmax(scores, axis=1)[pt.arange(32), y].mean()
    step = pytensor.function([x, y], loss, updates=rule(loss, weights + biases), mode="NUMBA")
    # Fresh labels keep the loss from vanishing, which would time arithmetic on denormals.
    rng, (batch,) = np.random.default_rng(0), arrays([(32, 784)], 1)
    return lambda: step(batch, rng.integers(10, size=32))


SECTIONS = {
    x.__name__: x for x in (large, many, tiny, rules, sparse, cold_compile, training, memory)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    chosen = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    packages = ["pytensor", "numba", "pymc", "pytensor_ml", "torch", "optax"]
    print(
        *(f"{x} {version(x)}," for x in packages if find_spec(x)),
        optrules.get_num_threads(),
        "threads",
    )
    for section in chosen:
        SECTIONS[section]()
