"""One run of NUTS on a function of NumPy arrays: nutpie's, or PyMC's where that is absent."""

import ctypes
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.util import find_spec
from itertools import count
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op, OutputStorageType

from optrules.cpu.threads import get_num_threads
from optrules.graph import Tensor

LogDensity = Callable[[np.ndarray], tuple[float, np.ndarray]]
# By chain and draw: the position as "z", and statistics under ArviZ's names.
Draws = dict[str, np.ndarray]

FULL_DEPTH = 10
_BOTH_HAVE = {x: x for x in ("diverging", "energy", "step_size")} | {"depth": "tree_depth"}
_OF_NUTPIE = _BOTH_HAVE | {"n_steps": "n_steps", "mean_tree_accept": "acceptance_rate"}
_OF_PYMC = _BOTH_HAVE | {"tree_size": "n_steps", "mean_tree_accept": "acceptance_rate"}


class NutsSettings(NamedTuple):
    tune: int
    draws: int
    target_accept: float = 0.8
    max_depth: int = FULL_DEPTH


def sampler_name() -> str:
    return "nutpie" if find_spec("nutpie") else "pymc"


def run_nuts(
    target: LogDensity,
    starts: np.ndarray,
    settings: NutsSettings,
    rng: np.random.Generator,
    in_threads: bool,
    show: Callable[[], None],
) -> Draws:
    """A chain from each start. `show` is called now and then."""
    jobs = zip(starts, rng.integers(2**30, size=len(starts)).tolist(), strict=True)
    by_nutpie, has_ended = sampler_name() == "nutpie", False

    def until_ended(z: np.ndarray) -> tuple[float, np.ndarray]:
        if has_ended:  # Let it finish at no cost. An exception can make nutpie panic.
            return -z @ z / 2, -z
        value, slope = target(z)
        return value, slope + 1e-30  # nutpie cannot start where a slope is exactly 0.

    # Never on this thread, since nutpie would take Ctrl-C for the end of one chain.
    with (
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ThreadPoolExecutor(get_num_threads() if in_threads and by_nutpie else 1) as pool,
    ):
        try:
            run = _by_nutpie if by_nutpie else _by_pymc
            futures = [pool.submit(run, until_ended, x, settings, seed) for x, seed in jobs]
            while wait(futures, timeout=0.25).not_done:
                show()
        finally:
            has_ended = True
            pool.shutdown(cancel_futures=True)
    chains = [x.result() for x in futures]
    return {name: np.stack([chain[name] for chain in chains]) for name in chains[0]}


def _by_nutpie(target: LogDensity, start: np.ndarray, settings: NutsSettings, seed: int) -> Draws:
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    numbers, thread = count(1), threading.local()

    def record(z: np.ndarray) -> Draws:
        """Python would make a thread state for each gradient, which triples a small one's time."""
        if (number := next(numbers)) == 1:
            thread.held = ctypes.pythonapi.PyGILState_Ensure()
        if number == settings.tune + settings.draws and hasattr(thread, "held"):
            ctypes.pythonapi.PyGILState_Release(thread.held)
        return {"z": z}

    model = from_pyfunc(
        start.size,
        lambda: target,
        lambda *_: record,
        [np.dtype("float64")],
        [start.shape],
        ["z"],
        make_initial_point_fn=lambda _: start.copy(),
    )
    trace = nutpie.sample(
        model,
        tune=settings.tune,
        draws=settings.draws,
        target_accept=settings.target_accept,
        maxdepth=settings.max_depth,
        seed=seed,
        chains=1,
        save_warmup=False,
        progress_bar=False,
    )
    stats = {ours: trace.sample_stats[theirs].values[0] for theirs, ours in _OF_NUTPIE.items()}
    return {"z": trace.posterior["z"].values[0], **stats}


def _by_pymc(target: LogDensity, start: np.ndarray, settings: NutsSettings, seed: int) -> Draws:
    import pymc as pm

    with pm.Model(model=None), pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        pm.Potential("target", _Target(target)(pm.Flat("z", shape=start.shape))[0])
        point, stats, found = {"z": start}, [], []
        step = pm.NUTS(
            target_accept=settings.target_accept,
            max_treedepth=settings.max_depth,
            early_max_treedepth=min(8, settings.max_depth),
            initial_point=point,
            rng=seed,
        )
    for i in range(-settings.tune, settings.draws):
        if i == 0:
            step.stop_tuning()
        point, (each,) = step.step(point)
        found.append(point["z"])
        stats.append(each)
    columns = {ours: [x[theirs] for x in stats] for theirs, ours in _OF_PYMC.items()}
    return {name: np.array(x[settings.tune :]) for name, x in {"z": found, **columns}.items()}


class _Target(Op):
    def __init__(self, target: LogDensity) -> None:
        self._target = target

    def make_node(self, z: Tensor) -> Apply:
        return Apply(self, [z], [pt.dscalar(), z.type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: OutputStorageType) -> None:
        outputs[0][0], outputs[1][0] = map(np.asarray, self._target(inputs[0]))

    def pullback(
        self, inputs: list[Tensor], outputs: list[Tensor], of: list[Tensor]
    ) -> list[Tensor]:
        return [of[0] * outputs[1]]

    L_op = pullback  # Its name before PyTensor 3.
