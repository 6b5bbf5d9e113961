"""The cost of `data_parallel` on 2 single-threaded ranks, which this script starts."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from contenders import LARGE, MANY, pytensor_step
from timing import report

import optrules
from optrules.distributed import data_parallel


def race(world: Any, steps: Mapping[str, Callable[[], object]], calls: int) -> dict[str, Any]:
    """As in timing.py, but every rank must make the same number of calls."""
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(16):
        for name, step in steps.items():
            world.Barrier()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            rounds[name].append(max(world.allgather(time.perf_counter() - start)) / calls)
    return {name: np.array(times[1:]) for name, times in rounds.items()}


def overhead(mpi: Any, shapes: Any, calls: int) -> dict[str, Any]:
    world, vector = mpi.COMM_WORLD, np.zeros(sum(map(np.prod, shapes)), "float32")
    local = pytensor_step(optrules.adam, shapes)
    steps = {
        "all-reduce, then a local step": lambda: (world.Allreduce(mpi.IN_PLACE, vector), local()),
        "data_parallel(adam)": pytensor_step(data_parallel(optrules.adam), shapes),
        "the local step alone": local,
    }
    return race(world, steps, calls)


def network_step(rule: Any, rows: int) -> Callable[[], object]:
    """A 784-1024-1024-10 ReLU network."""
    rng = np.random.default_rng(0)
    shapes = [(784, 1024), (1024, 1024), (1024, 10)]
    params = [pytensor.shared(rng.standard_normal(x, "float32") / 32) for x in shapes]
    x = pytensor.shared(rng.standard_normal((rows, 784), "float32"))
    scores = pt.maximum(pt.maximum(x @ params[0], 0) @ params[1], 0) @ params[2]
    return pytensor.function([], [], updates=rule((scores**2).mean(), params))


def scaling(world: Any) -> dict[str, Any]:
    alone = network_step(optrules.adam, 2048)
    steps = {
        "2 ranks, 1024 rows each": network_step(data_parallel(optrules.adam), 1024),
        "1 rank, 2048 rows": lambda: time.sleep(0.1) if world.rank else alone(),
    }
    return race(world, steps, 3)


if __name__ == "__main__":
    if sys.argv[1:] != ["--started"]:
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
        threads = dict.fromkeys(["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"], "1")
        command = [mpiexec, "-n", "2", sys.executable, "-m", "mpi4py", __file__, "--started"]
        sys.exit(subprocess.run(command, env=os.environ | threads).returncode)
    from mpi4py import MPI

    results = {"large": overhead(MPI, LARGE, 5), "many": overhead(MPI, MANY, 300)}
    results["a network"] = scaling(MPI.COMM_WORLD)
    for title, rounds in results.items() if MPI.COMM_WORLD.rank == 0 else ():
        report(title, rounds)
