"""Tests the kernels on a real GPU, and times them beside their peers. See scripts/gpu."""

import argparse
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any

from optrules import adam, clip, gpu, low_precision, nan_guard
from optrules.cuda import driver

Shapes = list[tuple[int, ...]]
Step = Callable[[], Any]

WIDTH = 768
BLOCK: Shapes = [(WIDTH,)] * 4  # Two layer norms, and then four linear layers.
for fan_in, fan_out in [(1, 3), (1, 1), (1, 4), (4, 1)]:
    BLOCK += [(fan_in * WIDTH, fan_out * WIDTH), (fan_out * WIDTH,)]
WORKLOADS: dict[str, Shapes] = {
    "billion": [(125_000_000,)] * 8,
    "gpt2": [(50257, WIDTH), (1024, WIDTH), *BLOCK * 12, (WIDTH,), (WIDTH,)],
    "small": [(32, 32), (32,)] * 500,
}
FORMS = {"": 32, "16 bits": 16, "8 bits": 8, "torch class": 32}  # The bits of a moment.
DEVICE = "cuda"
RATE = 1e-3
ADAM_BYTES = 28  # For each float32 parameter: four reads and three writes.
PYTEST = [sys.executable, "-m", "pytest", "-q", "--hardware"]


def seconds(step: Step, wait: Step) -> float:
    """The median over 7 rounds of the time per step, the host's share included."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait()
        return (time.perf_counter() - start) / calls

    timed(3)
    calls = math.ceil(0.1 / timed(3))
    return statistics.median(timed(calls) for _ in range(7))


def tensors(shapes: Shapes) -> list[Any]:
    import torch

    return [torch.randn(shape, device=DEVICE) for shape in shapes]


def time_copy(shapes: Shapes) -> float:
    """The time that Adam's bytes would take at the speed of a copy, which moves 8 for each."""
    import torch

    source, target = tensors([(sum(map(math.prod, shapes)),)] * 2)
    return seconds(partial(target.copy_, source), torch.cuda.synchronize) * ADAM_BYTES / 8


def time_optrules(shapes: Shapes, stack: bool, bits: int) -> float:
    """Gradients come from two sets in turn, so that each step finds them at other addresses."""
    rule = adam(learning_rate=RATE)
    rule = rule if bits == 32 else low_precision(rule, bits=bits)
    optimizer = gpu.Optimizer(clip(nan_guard(rule)) if stack else rule, tensors(shapes))
    gradients = cycle([tensors(shapes), tensors(shapes)])
    return seconds(lambda: optimizer.step(next(gradients)), optimizer.synchronize)


def with_gradients(shapes: Shapes) -> list[Any]:
    params = [x.requires_grad_() for x in tensors(shapes)]
    for p, g in zip(params, tensors(shapes), strict=True):
        p.grad = g
    return params


def time_torch_class(shapes: Shapes, stack: bool) -> float:
    import torch

    from optrules.torch import Optimizer

    optimizer = Optimizer(clip(nan_guard(adam)) if stack else adam, with_gradients(shapes), lr=RATE)
    return seconds(optimizer.step, torch.cuda.synchronize)


def time_torch(shapes: Shapes, stack: bool) -> float:
    import torch

    params = with_gradients(shapes)
    optimizer = torch.optim.Adam(params, RATE, fused=True)

    def clipped() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return seconds(clipped if stack else optimizer.step, torch.cuda.synchronize)


def time_optax(shapes: Shapes, stack: bool) -> float:
    import jax
    import optax

    if jax.default_backend() != "gpu":
        raise RuntimeError("JAX has no CUDA plugin.")
    rule = optax.adam(RATE)
    if stack:
        rule = optax.chain(optax.clip_by_global_norm(1.0), rule)
    params, grads = ([jax.random.normal(jax.random.key(i), x) for x in shapes] for i in (0, 1))
    carried = [params, rule.init(params)]

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, grads: Any) -> Any:
        steps, state = rule.update(grads, state, params)
        return optax.apply_updates(params, steps), state

    def step() -> None:
        carried[:] = update(*carried, grads)

    return seconds(step, lambda: jax.block_until_ready(carried))


def alone(measure: Callable[..., float], *args: Any) -> float:
    """Measure in a new process, which gives all its memory back. A failure is NaN."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            return pool.submit(measure, *args).result()
    except Exception as error:
        print(f"{measure.__name__} failed: {error!r}", flush=True)
        return math.nan


def rows(workload: str) -> list[str]:
    shapes, found = WORKLOADS[workload], []
    limit = alone(time_copy, shapes)
    for stack in (False, True):
        theirs, optax = (alone(x, shapes, stack) for x in (time_torch, time_optax))
        for form, bits in FORMS.items():
            if form == "torch class":
                ours = alone(time_torch_class, shapes, stack)
            else:
                ours = alone(time_optrules, shapes, stack, bits)
            share = limit / ours * (12 + 4 * stack + bits / 2) / ADAM_BYTES
            wanted = 2 if workload == "small" else 1.3 if stack else 1.25 if bits < 32 else 1
            needs_bandwidth = workload == "billion" and bits == 32 and not stack
            met = theirs / ours >= wanted and (share >= 0.9 or not needs_bandwidth)
            name = ", ".join(filter(None, [workload, "stack" * stack, form]))
            found.append(
                f"{name:<30}{ours * 1e3:>9.3f} ms{share:>9.0%}"
                f"{theirs / ours:>8.2f}{optax / ours:>8.2f}   {'met' if met else 'MISSED'}"
            )
            print(found[-1], flush=True)
    return found


def passes(*command: str) -> str:
    return "FAILED" if subprocess.run(command).returncode else "passed"


def run_tests() -> str:
    workers = ["-n", "auto"] if find_spec("xdist") else []
    folders = ["tests/gpu", "tests/torch_class", "--ignore=tests/gpu/test_source.py"]
    return passes(*PYTEST, *workers, *folders, "-k", "not leanest")  # That one downloads a model.


def run_sanitizer() -> str:
    if not shutil.which("compute-sanitizer"):
        return "not installed"
    tests = [*PYTEST, "tests/gpu/test_kernels.py", "-k", "unaligned or same_bits or any_shape"]
    return ", ".join(
        f"{tool} {passes('compute-sanitizer', f'--tool={tool}', '--error-exitcode=1', *tests)}"
        for tool in ("memcheck", "racecheck")
    )


def main() -> None:
    checks = {"tests": run_tests, "sanitizer": run_sanitizer}
    known = [*checks, *WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=known, help=f"any of: {' '.join(known)}")
    sections = parser.parse_args().sections
    if unknown := set(sections) - set(known):
        parser.error(f"unknown sections: {' '.join(unknown)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX must share the GPU.
    multiprocessing.set_forkserver_preload(["__main__", "optrules.torch", "optax"])
    try:
        card = driver.describe(0)
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))

    table = [card, *(f"{name}: {run()}" for name, run in checks.items() if name in sections)]
    if workloads := [name for name in WORKLOADS if name in sections]:
        table.append(f"{'':<30}{'optrules':>12}{'of copy':>9}{'torch':>8}{'optax':>8}   target")
        table += [row for name in workloads for row in rows(name)]
    print("", *table, sep="\n")
    sys.exit(any("FAILED" in line for line in table))


if __name__ == "__main__":
    main()
