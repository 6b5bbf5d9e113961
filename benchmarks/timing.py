"""Times contenders in alternating rounds, so that all of them meet the same noise."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

ROUND_SECONDS = 0.15


def race(
    steps: Mapping[str, Callable[[], object]], count: int = 15, pause: float = 0.15
) -> dict[str, np.ndarray]:
    """Each one's mean seconds per call, in each round. One that returns a float times itself."""
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()
    for _ in range(count):
        for name, step in steps.items():
            time.sleep(pause)  # Lets the previous contender's threads stop spinning.
            step()
            calls, own, start = 0, 0.0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < ROUND_SECONDS or calls < 3:
                own += seconds if type(seconds := step()) is float else 0
                calls += 1
            rounds[name].append((own or elapsed) / calls)
    return {name: np.array(times) for name, times in rounds.items()}


def report(title: str, rounds: Mapping[str, np.ndarray]) -> None:
    """Print mean times, their ratios to the first, and the quartiles of that ratio over rounds."""
    first = next(iter(rounds))
    print(f"\n{title:<34}{'mean':>12}   ratio to '{first}' (quartiles over rounds)")
    for name, times in rounds.items():
        low, high = np.quantile(times / rounds[first], [0.25, 0.75])
        seconds, ratio = times.mean(), times.mean() / rounds[first].mean()
        shown = f"{seconds * 1e3:.2f} ms" if seconds > 2e-3 else f"{seconds * 1e6:.1f} µs"
        print(f"  {name:<32}{shown:>12}   {ratio:.2f} ({low:.2f} to {high:.2f})", flush=True)


def peak_memory() -> int:
    """In bytes, on Linux. `getrusage` would count the peak of the process that started this one."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def cold(function: Callable[..., Any], *args: Any) -> Any:
    """Call it in a new process, with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={folder}", "NUMBA_CACHE_DIR": folder}
        context = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, caches), ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *args).result()
