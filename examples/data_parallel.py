"""Trains on digits with each batch split over the ranks.

Run it as `mpiexec -n 2 python -m mpi4py examples/data_parallel.py`, or alone as one rank.
"""

import argparse

import numpy as np
import pytensor
from common import Network, digits
from mpi4py import MPI

from optrules import adam, clip, nan_guard
from optrules.distributed import data_parallel

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, help="default: %(default)s")
    args, world = parser.parse_args(), MPI.COMM_WORLD
    x, test_x, y, test_y = digits()
    net = Network()

    rule = data_parallel(clip(nan_guard(adam(learning_rate=0.01))), weight=net.y.size)
    step = pytensor.function([net.x, net.y], [], updates=rule(net.loss, net.params))
    rng = np.random.default_rng(0)  # The same on every rank, so that all make as many calls.
    for _ in range(args.epochs):
        for batch in np.array_split(rng.permutation(len(y)), len(y) // 64):
            mine = batch[world.rank :: world.size]
            step(x[mine], y[mine])

    if world.rank == 0:
        accuracy = np.mean(net.scores.eval({net.x: test_x}).argmax(axis=1) == test_y)
        print(f"Held-out accuracy with {world.size} ranks: {accuracy:.1%}")
