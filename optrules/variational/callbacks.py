"""What `fit` does after each of PyMC's steps: count, save, and see whether it has settled."""

import numbers
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pytensor.tensor.random.type import RandomType

from optrules.graph import Tensor
from optrules.records.entries import overwrite
from optrules.runs.checkpoints import load, save
from optrules.runs.metrics import metrics
from optrules.runs.snapshots import load_state_dict, state_dict
from optrules.variational.fingerprint import Fingerprint

if TYPE_CHECKING:
    import pymc as pm


Callback = Callable[["pm.Approximation", np.ndarray, int], object]


def batches_in_data(approx: "pm.Approximation") -> float:
    """By `total_size`. PyMC divides its loss by this."""
    return float(approx.symbolic_normalizing_constant.eval(mode="FAST_COMPILE"))


class Settling:
    """The callback that stops a fit whose ELBO has settled."""

    _WINDOW = 500

    def __init__(self, tolerance: float, approx: "pm.Approximation") -> None:
        if not isinstance(tolerance, numbers.Real) or not tolerance > 0:
            raise ValueError(f"tolerance must be a number of nats above 0, not {tolerance!r}.")
        self._tolerance: float = tolerance / batches_in_data(approx)
        self._totals: list[np.ndarray] = []

    def __call__(self, approx: "pm.Approximation", losses: np.ndarray, _: int) -> None:
        values = [np.array(p.get_value(borrow=True), "float64") for p in approx.params]
        is_first = len(losses) % self._WINDOW == 1
        self._totals = values if is_first else list(map(np.add, self._totals, values))
        if len(losses) % self._WINDOW or len(losses) < 2 * self._WINDOW:
            return
        before, now = losses[-2 * self._WINDOW :].reshape(2, -1)
        # While the ELBO is still wild, two windows can agree by chance.
        noise = now.std() / self._WINDOW**0.5
        if max(abs(before.mean() - now.mean()), noise) < self._tolerance:
            for p, total in zip(approx.params, self._totals, strict=True):
                overwrite(p, total / self._WINDOW)
            raise StopIteration("The ELBO has settled.")


class Checkpointing:
    """The callback that counts calls across resumed runs, runs the user's, and saves."""

    def __init__(
        self,
        inference: "pm.Inference",
        path: str | os.PathLike[str] | None,
        every: int,
        callbacks: list[Callback],
        replacements: Mapping[Tensor, Tensor] | None,
    ) -> None:
        self.inference, self.path, self.every, self.callbacks = inference, path, every, callbacks
        self.calls = 0
        if path is not None:
            self._fingerprint = Fingerprint(inference.approx, replacements or {})

    def __call__(self, approx: "pm.Approximation", losses: np.ndarray, _: int) -> None:
        self.calls += 1
        if self.calls % self.every == 0:
            self.save()
        for callback in self.callbacks:
            callback(approx, losses, self.calls)

    def save(self) -> None:
        if self.path is not None:
            draws = [x.bit_generator.state for x in self._generators()]
            extra = {"calls": self.calls, "draws": draws, "variables": self._variables()}
            extra["rate"] = metrics(self.inference.approx)["learning_rate"]
            extra["problem"] = self._fingerprint.to_save()
            save(self.path, self.inference.approx, extra=extra)

    def resume(self) -> None:
        if self.path is None or not Path(self.path).exists():
            return
        approx, variables = self.inference.approx, self._variables()
        before, extra = state_dict(approx), load(self.path, approx).extra
        if not isinstance(extra, dict) or not extra.keys() >= {"calls", "draws", "variables"}:
            extra = {"calls": metrics(approx)["step"], "draws": [], "variables": variables}
        if fault := self._difference(extra):
            load_state_dict(approx, before)
            raise ValueError(f"{self.path} {fault}. Remove the file, or give another checkpoint.")
        self.calls = extra["calls"]
        self._keep_step_sizes(extra.get("rate"))
        for generator, state in zip(self._generators(), extra["draws"], strict=False):
            generator.bit_generator.state = state

    def _difference(self, extra: dict[str, Any]) -> str | None:
        saved, ours = ", ".join(extra["variables"]), ", ".join(self._variables())
        if saved != ours:
            return f"is a fit of {saved}, but this model has {ours}"
        # Under MPI, the file describes rank 0's share of the data.
        if "problem" not in extra or self.inference.approx.optrules_records[0].rank:
            return None
        changed = ", ".join(self._fingerprint.changed_since(extra["problem"]))
        return f"was fitted with other data or another definition of {changed}" if changed else None

    def _keep_step_sizes(self, saved_rate: float | None) -> None:
        """A longer `advi` has a higher rate here, but its gains grew to suit the lower one."""
        approx = self.inference.approx
        if saved_rate and (rate := metrics(approx)["learning_rate"]) and rate > saved_rate:
            state = state_dict(approx)
            gains = {name: x for name, x in state.items() if name.startswith("adagain.gain[")}
            load_state_dict(
                approx, state | {name: x * (saved_rate / rate) for name, x in gains.items()}
            )

    def _variables(self) -> list[str]:
        """What the entries of PyMC's flat parameters stand for, in order."""
        layouts = (x for group in self.inference.approx.groups for x in group.ordering.values())
        return [f"{name}{list(map(int, shape))}" for name, _, shape, _ in layouts]

    def _generators(self) -> list[np.random.Generator]:
        """PyMC's, for its draws and minibatches. JAX mode keeps keys of its own instead."""
        shared = self.inference.state.step.get_shared()
        values = [x.get_value(borrow=True) for x in shared if isinstance(x.type, RandomType)]
        return [x for x in values if isinstance(x, np.random.Generator)]
