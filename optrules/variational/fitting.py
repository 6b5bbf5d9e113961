"""`pm.fit`, with what a rule cannot get through `obj_optimizer=`: the loss, metrics and files."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.random.type import RandomType

from optrules.config.reading import from_config
from optrules.core.entries import overwrite
from optrules.core.kinds import Integer
from optrules.core.presets import as_rule
from optrules.core.rules import Rule
from optrules.core.spelling import suggestion
from optrules.core.stack import walk
from optrules.runs.checkpoints import load, save
from optrules.runs.finding import attached
from optrules.runs.metrics import metrics
from optrules.runs.snapshots import load_state_dict, state_dict
from optrules.variational.advi import advi

_METHODS = {"advi": "ADVI", "fullrank_advi": "FullRankADVI", "svgd": "SVGD", "asvgd": "ASVGD"}


def fit(
    n: int = 10_000,
    method: Any = "advi",
    model: Any = None,
    random_seed: Any = None,
    start: Any = None,
    start_sigma: Any = None,
    inf_kwargs: dict[str, Any] | None = None,
    *,
    obj_optimizer: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    every: int = 1000,
    callbacks: Iterable[Callable[..., Any]] | None = None,
    progressbar: bool = True,
    **options: Any,
) -> Any:
    """Fit a PyMC model as `pm.fit` does, and return the approximation.

    `obj_optimizer` is a rule or a config, and `advi(n)` unless given. It gets the loss. `metrics`,
    `save`, `load` and `averaged` take the approximation, in a callback too.

    `checkpoint` is written after each `every` steps and at the end. If it exists, the fit goes on
    from there until `n` steps have been made in all.
    """
    n, every = Integer(0).clean(n, "n"), Integer(1).clean(every, "every")
    rule = advi(max(n, 1)) if obj_optimizer is None else as_rule(obj_optimizer)
    if callable(rule) and not isinstance(rule, Rule):
        raise TypeError(
            f"obj_optimizer must be an optrules rule, not {rule!r}. optrules.compat has PyMC's."
        )
    if checkpoint is not None and not Path(checkpoint).parent.is_dir():
        raise FileNotFoundError(f"There is no folder for checkpoint={str(checkpoint)!r}.")
    given = {"random_seed": random_seed, "start": start, "start_sigma": start_sigma}
    inference = _inference(method, model, inf_kwargs or {}, given)
    progress = _Progress(inference, checkpoint, every, list(callbacks or ()))
    inference.objective.step_function = partial(_noted_step_function, inference.objective)
    inference.objective.updates = _with_rule(inference.objective, from_config(rule))
    try:
        inference.fit(0, callbacks=[progress], progressbar=False, **options)  # Only compiles.
    finally:
        del inference.objective.updates
    progress.resume()
    if n > progress.calls:
        theme = {x: options[x] for x in options.keys() & {"progressbar_theme"}}
        inference.refine(n - progress.calls, progressbar=progressbar, **theme)
        progress.save()
        if (seen := metrics(inference.approx)).get("skipped") and not seen["step"]:
            raise FloatingPointError(
                "The guard skipped every step, so nothing was fitted. "
                "Look for NaN in the data, and check the starting point."
            )
    inference.approx.hist = inference.hist
    for p in inference.approx.params:
        overwrite(p, np.asarray(p.get_value()))  # JAX mode leaves its own arrays there.
    return inference.approx


def _inference(method: Any, model: Any, inf_kwargs: dict[str, Any], given: dict[str, Any]) -> Any:
    import pymc as pm

    if isinstance(method, pm.variational.Inference):
        return method
    if (name := str(method).lower()) not in _METHODS:
        raise ValueError(f"method cannot be {method!r}. {suggestion(name, _METHODS)}")
    if given["start_sigma"] is not None and name != "advi":
        raise ValueError('start_sigma needs method="advi".')
    settings = inf_kwargs | {key: value for key, value in given.items() if value is not None}
    return getattr(pm, _METHODS[name])(model=pm.modelcontext(model), **settings)


def _noted_step_function(objective: Any, **options: Any) -> Any:
    """It stays on the inference, so that the approximation also follows its later, plain fits."""
    step = type(objective).step_function(objective, **options)
    objective.approx.optrules_records = attached(step.get_shared())
    return step


def _with_rule(objective: Any, rule: Rule[...]) -> Callable[..., Any]:
    """PyMC shows its loss only once the optimizer has returned, so the rule is called after."""
    from pymc.pytensorf import collect_default_updates, reseed_rngs

    build = objective.updates

    def updates(**options: Any) -> Any:
        asked: list[Any] = []

        def note(*grads_and_params: Any) -> dict[Any, Any]:
            asked.extend(grads_and_params)
            return {}

        result = build(**options | {"obj_optimizer": note})
        ours = rule(*asked, loss=result.loss)
        # PyMC renews only the draws that its score uses, so with no score they would never change.
        draws = collect_default_updates(asked[0])
        reseed_rngs(list(draws), objective.approx.rng.randint(2**30))
        result.update({x: value for x, value in (ours | draws).items() if x not in result})
        guarded = any(isinstance(x, Rule) and x._definition.guards for x in walk(rule))
        if guarded and result.loss is not None:  # PyMC stops at NaN, even if the step was skipped.
            result.loss = pt.switch(pt.isnan(result.loss), np.inf, result.loss)
        return result

    return updates


class _Progress:
    """The callback that counts calls across resumed runs, runs the user's, and saves."""

    def __init__(self, inference: Any, path: Any, every: int, callbacks: list[Any]) -> None:
        self.inference, self.path, self.every, self.callbacks = inference, path, every, callbacks
        self.calls = 0

    def __call__(self, approx: Any, losses: Any, _: int) -> None:
        self.calls += 1
        if self.calls % self.every == 0:
            self.save()
        for callback in self.callbacks:
            callback(approx, losses, self.calls)

    def save(self) -> None:
        if self.path is not None:
            draws = [x.bit_generator.state for x in self._generators()]
            extra = {"calls": self.calls, "draws": draws, "variables": self._variables()}
            save(self.path, self.inference.approx, extra=extra)

    def resume(self) -> None:
        if self.path is None or not Path(self.path).exists():
            return
        approx, variables = self.inference.approx, self._variables()
        before, extra = state_dict(approx), load(self.path, approx).extra
        if not isinstance(extra, dict) or not extra.keys() >= {"calls", "draws", "variables"}:
            extra = {"calls": metrics(approx)["step"], "draws": [], "variables": variables}
        if extra["variables"] != variables:
            load_state_dict(approx, before)
            raise ValueError(
                f"{self.path} is a fit of {', '.join(extra['variables'])}, but this model has "
                f"{', '.join(variables)}. Remove the file, or give another checkpoint."
            )
        self.calls = extra["calls"]
        for generator, state in zip(self._generators(), extra["draws"], strict=False):
            generator.bit_generator.state = state

    def _variables(self) -> list[str]:
        """What the entries of PyMC's flat parameters stand for, in order."""
        layouts = (x for group in self.inference.approx.groups for x in group.ordering.values())
        return [f"{name}{list(map(int, shape))}" for name, _, shape, _ in layouts]

    def _generators(self) -> list[np.random.Generator]:
        """PyMC's, for its draws and minibatches. JAX mode keeps keys of its own instead."""
        shared = self.inference.state.step.get_shared()
        values = [x.get_value(borrow=True) for x in shared if isinstance(x.type, RandomType)]
        return [x for x in values if isinstance(x, np.random.Generator)]
