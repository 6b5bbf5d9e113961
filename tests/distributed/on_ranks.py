"""What each rank runs for test_distributed.py: `on_ranks.py FOLDER CHECK...`."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import PYTHON, Run, assert_close, normal
from mpi4py import MPI

import optrules
from optrules import adam, clip, eve, nan_guard, sgd, state_dict
from optrules.distributed import data_parallel, local_sgd
from optrules.graph import all_reduce

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
FOLDER = Path(sys.argv[1])
STACK = clip(nan_guard(eve(learning_rate=0.05, beta3=0.5)), 2)
ROWS = pt.lscalar("rows")


@optrules.wrapper
def cautious_by_last_call(inner, params, grads, state, t):
    steps = [u * (u * state[p].g <= 0) for p, u in zip(params, inner(grads), strict=True)]
    for p, g in zip(params, grads, strict=True):
        state[p].g = g
    return steps


class Model:
    """A regression with parameters of both dtypes."""

    def __init__(self, rule, seed, mode=PYTHON, **options):
        w, b = normal(seed, [(3, 2), 2])
        self.params = [pytensor.shared(w, "w"), pytensor.shared(b.astype("float32"), "b")]
        x, y = pt.dmatrices("x", "y")
        loss = ((x @ self.params[0] + self.params[1] - y) ** 2).mean()
        self.updates = rule(loss, self.params, **options)
        self.function = pytensor.function(
            [x, y, ROWS], [], updates=self.updates, mode=mode, on_unused_input="ignore"
        )

    def train(self, seeds, rows=slice(None)):
        for seed in seeds:
            x, y = (x[rows] for x in normal(100 + seed, [(12, 3), (12, 2)]))
            self.function(x, y, len(x))
        return [np.array(p.get_value()) for p in self.params]


def assert_identical(updates):
    bits = WORLD.allgather({name: x.tobytes() for name, x in state_dict(updates).items()})
    assert all(x == bits[0] for x in bits)


def joined_batch(modes=(PYTHON,)):
    wanted = Model(STACK, 0).train(range(8))
    # The last of four ranks has no rows at all.
    cuts = {1: [0, 12], 2: [0, 3, 12], 4: [0, 1, 7, 12, 12]}[SIZE]
    for rule, rows, options in [
        (data_parallel(STACK), slice(RANK, None, SIZE), {"fused": False}),
        (data_parallel(STACK), slice(RANK, None, SIZE), {}),
        *((data_parallel(STACK, weight=ROWS), slice(*cuts[RANK:][:2]), {"mode": x}) for x in modes),
    ]:
        model = Model(rule, RANK, **options)
        assert_close(model.train(range(8), rows), wanted, 1e-5)
        assert_identical(model.updates)


def compiled_modes():
    joined_batch(["FAST_RUN", "JAX"])
    merged_rules(["FAST_RUN", "JAX"])


def merged_rules(modes=()):
    for mode in modes or (PYTHON, pytensor.Mode("py", "fast_run")):
        a, b, rule = pytensor.shared(0.0), pytensor.shared(0.0), data_parallel(sgd(learning_rate=1))
        updates = rule([1], [a]) | rule([10], [b])
        outputs = [updates[b if RANK else a]]
        pytensor.function([], outputs, updates=updates, mode=mode)()
        assert_close([a.get_value(), b.get_value()], [-1, -10])


def ranks_that_part_are_told():
    path, rule = FOLDER / "start", data_parallel(sgd(learning_rate=0.1))
    first, second = Run(rule, 1), Run(rule, 1)
    with pytest.raises(RuntimeError, match="stepping different updates"):
        (first if RANK else second).step(1)
    first.params[0].set_value(1.0 + RANK)
    with pytest.raises(RuntimeError, match="start from different parameters"):
        first.step(1)
    second.step(1), optrules.save(path, second.updates), WORLD.Barrier(), second.step(1)
    for write in (lambda updates: optrules.load(path, updates), optrules.reset):
        if RANK == 0:
            write(second.updates)
        with pytest.raises(RuntimeError, match="did not both load"):
            second.step(1)
        optrules.load(path, second.updates)
        assert_close(second.step(1), 0.8)
    WORLD.Barrier()
    if RANK == 0:
        path.unlink()
    rate = pytensor.shared(0.1)
    run = Run(data_parallel(sgd(learning_rate=rate)), 1)
    rate.set_value(0.1 + 1e-9 * RANK), run.step(1), run.step(1)  # No more than rounding.
    rate.set_value(0.1 + 0.1 * RANK), run.step(1)
    with pytest.raises(RuntimeError, match="have taken different steps"):
        run.step(1)
    # These act on a rank's own gradient, before the sum.
    own = optrules.accumulate(clip(nan_guard(rule, "zero", patience=3)), 2)
    run = Run(optrules.ema(own), 1)
    assert_close([run.step(RANK * 10) for _ in range(2)], [1, 0.95])


def long_vectors_go_in_slices():
    sizes = []

    class Short(MPI.Intracomm):
        def Allreduce(self, source, vector):
            sizes.append(vector.nbytes)
            super().Allreduce(source, vector)

        def Bcast(self, vector):
            sizes.append(vector.nbytes)
            super().Bcast(vector)

    with mock.patch.object(all_reduce, "_SLICE_BYTES", 24):
        run = Run(data_parallel(sgd(learning_rate=2), Short(WORLD)), np.arange(7.0) + RANK)
        assert_close(run.step(np.arange(7.0) * RANK), np.zeros(7), 0)
    assert max(sizes) == 24


def one_all_reduce_for_each_dtype():
    sent = []

    class Counting(MPI.Intracomm):
        def Allreduce(self, source, vector):
            sent.append((vector.dtype.name, vector.size))
            super().Allreduce(source, vector)

    run = Run(data_parallel(eve, Counting(WORLD), 2), *normal(0, [3, (2, 2), ()], "float32"))
    run.step(*normal(1, [3, (2, 2), ()]))
    Model(data_parallel(adam, Counting(WORLD)), 0).train([0])
    assert sent == [("float32", 10), ("float64", 6), ("float32", 2)]
    sent.clear()
    Model(local_sgd(adam, 3, Counting(WORLD)), 0).train(range(7))
    assert len(sent) == 2 * 2


def a_nan_on_one_rank_skips_on_all():
    run = Run(data_parallel(nan_guard(optrules.gradient_noise(adam))), np.full(2, 1.0 + RANK))
    assert_close(run.step([1, np.nan if RANK == SIZE - 1 else 1]), 1, 0)
    for _ in range(2):
        assert_close(run.step([RANK, 1]) != 1, True)
        assert_identical(run.updates)
        optrules.reset(run.updates)


def local_steps():
    rule = local_sgd(nan_guard(sgd(learning_rate=0.1)), every=2)
    for fused in (True, False):
        run, mean = Run(rule, np.full(3, 5.0 + RANK), fused=fused), (SIZE - 1) / 2
        assert_close(run.step(np.full(3, RANK)), 5 - 0.1 * RANK)
        assert_close(run.step(np.full(3, RANK or np.nan)), 5 - 0.2 * mean)
        assert len({x.tobytes() for x in WORLD.allgather(run.values[0])}) == 1
        assert_close(run.step(np.full(3, RANK)), 5 - 0.2 * mean - 0.1 * RANK)


def differences_are_errors_on_every_rank():
    last = RANK == SIZE - 1
    for rule, values, message in [
        (data_parallel(adam), [np.ones(2 + last)], rf"shape \(2,\), but rank {SIZE - 1} has"),
        (data_parallel(adam), [1, 2][: 1 + last], "has the parameter b"),
        (data_parallel(sgd if last else adam), [RANK], r"has the rule data_parallel\(sgd\)"),
        (local_sgd(adam, 1 + last), [RANK], "every=2"),
        (local_sgd(adam, 1) if last else data_parallel(adam), [RANK], "has the rule local_sgd"),
        (data_parallel(adam(learning_rate=pytensor.shared(1.0 + last))), [RANK], "rate=2.0"),
        (nan_guard(data_parallel(adam)), [1], "nan_guard would decide on each rank alone"),
        (optrules.plateau(data_parallel(adam)), [1], "plateau would decide"),
        (data_parallel(optrules.lbfgs), [1], "only this rank's batch"),
        (data_parallel(adam(learning_rate=lambda k: 1 + last)), [RANK], "first rate of 2"),
        (data_parallel(optrules.sam(adam)), [1], "Put it outside"),
        (data_parallel(optrules.svrg), [1], "snapshot of only this rank's data"),
        (data_parallel(local_sgd(adam, 2)), [1], "once"),
        (optrules.decorrelate(data_parallel(adam), 1), [[1, 1]], "decorrelate would decide"),
        (cautious_by_last_call(data_parallel(adam)), [1], "by_last_call would decide"),
        (nan_guard(local_sgd(adam, 2)), [1], "nan_guard would decide on each rank alone"),
    ]:
        with pytest.raises(ValueError, match=message):
            Run(rule, *values)


def save():
    model = Model(data_parallel(STACK), RANK)
    model.train(range(4), slice(RANK, None, SIZE))
    optrules.save(FOLDER / f"from{RANK}", model.updates)
    if RANK == 0:  # Neither waits for the others.
        optrules.save(FOLDER / "from0", model.updates)
        optrules.load(FOLDER / "from0", model.updates)


def resume():
    model = Model(data_parallel(STACK), 9)
    optrules.load(FOLDER / "from0", model.updates)
    ended = model.train(range(4, 8), slice(RANK, None, SIZE))
    assert_close(ended, Model(STACK, 0).train(range(8)), 1e-5)


def towards_own_target(rule):
    """Gives a function that makes some calls and returns w, and the compiled step."""
    w, total = pytensor.shared(0.0, "w"), pytensor.shared(0.0, "total")
    updates = rule((w - 10 * RANK) ** 2, [w]) | {total: total + RANK}
    step = pytensor.function([], [], updates=updates, mode=PYTHON)

    def train(calls):
        for _ in range(calls):
            step()
        return w.get_value(), total.get_value()

    return train, step


def each_rank_resumes_its_own_state():
    base, path = sgd(learning_rate=0.1), FOLDER / "own"
    for rule, wanted in [
        (local_sgd(base, 4), 10 * (1 - 0.8**4) / 2),  # 2.952
        (optrules.accumulate(data_parallel(base), 4), 1),
        (data_parallel(base), 5 * (1 - 0.8**4)),
    ]:
        train, step = towards_own_target(rule)
        train(3), optrules.save(path, step), WORLD.Barrier()
        train, step = towards_own_target(rule)
        optrules.load(path, step)
        assert_close(train(1), (wanted, 4 * RANK))


def a_save_on_rank_0_alone_resumes_only_after_an_average():
    base, path = sgd(learning_rate=0.1), FOLDER / "own"

    def save_on_rank_0(step):
        WORLD.Barrier()
        if RANK == 0:
            optrules.save(path, step)
        WORLD.Barrier()

    for rule in (local_sgd(base, 4), optrules.accumulate(data_parallel(base), 4)):
        train, step = towards_own_target(rule)
        train(2), optrules.save(path, step), train(1), save_on_rank_0(step)
        with pytest.raises(ValueError, match=r"own\.rank1 is missing, or is not from the same"):
            optrules.load(path, step)
        averaged, _ = train(1)
        save_on_rank_0(step), train(1)
        with pytest.warns(UserWarning, match="every rank resumes with rank 0's state"):
            optrules.load(path, step)
        assert_close(train(0), (averaged, 0))


def fail_before_the_rule_is_called():
    assert RANK == 0, "this rank fails"
    Run(data_parallel(adam), 1)


def fail_on_one_rank():
    run = Run(data_parallel(adam), 1)
    assert RANK == 0, "this rank fails"
    run.step(1)


for check in sys.argv[2:]:
    globals()[check]()
print("finished", flush=True)
