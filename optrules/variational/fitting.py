"""`pm.fit`, with what a rule cannot get through `obj_optimizer=`: the loss, metrics and files."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.compile import Function

from optrules.advi import advi
from optrules.calling.rules import Rule
from optrules.config.reading import from_config
from optrules.defining.kinds import Integer
from optrules.defining.presets import as_rule
from optrules.defining.spelling import suggestion
from optrules.minimizing.convergence import ConvergenceWarning
from optrules.records.entries import overwrite
from optrules.runs.finding import attached
from optrules.runs.metrics import metrics
from optrules.stacks.stack import walk
from optrules.variational.callbacks import Callback, Checkpointing, Settling
from optrules.variational.density import InitialValues
from optrules.variational.judging import Judge

if TYPE_CHECKING:
    import pymc as pm
    from pymc.variational.opvi import ObjectiveFunction

_METHODS = {"advi": "ADVI", "fullrank_advi": "FullRankADVI", "svgd": "SVGD", "asvgd": "ASVGD"}


def fit(
    n: int = 10_000,
    method: "str | pm.Inference" = "advi",
    model: "pm.Model | None" = None,
    random_seed: int | None = None,
    start: InitialValues | None = None,
    start_sigma: Mapping[str, ArrayLike] | None = None,
    inf_kwargs: dict[str, object] | None = None,
    *,
    obj_optimizer: Callable[..., object] | str | Mapping[str, object] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    every: int = 1000,
    callbacks: Iterable[Callback] | None = None,
    progressbar: bool = True,
    tolerance: float | None = None,
    verdict: bool = True,
    **options: Any,
) -> "pm.Approximation":
    """Fit a PyMC model as `pm.fit` does, and return the approximation.

    `obj_optimizer` is a rule or a config, and `advi(n)` unless given. It gets the loss. `metrics`,
    `save`, `load` and `averaged` take the approximation, in a callback too.

    `checkpoint` is written after each `every` steps and at the end. If it exists, the fit goes on
    from there until `n` steps have been made in all. If those steps make the fit worse, it is put
    back. The checkpoint of a model with other variables, priors or data is refused.

    With a `tolerance` in nats, it stops once 500 steps raise the mean ELBO of all the data by less
    than that, and ends at the mean of their parameters.

    With `verdict`, a mean-field or full-rank fit is checked by a short run of NUTS. It gives a
    `ConvergenceWarning` if it has not converged or cannot hold the posterior, and `metrics` has
    `converged`, `reliable`, `elbo` and `pareto_k`. That compiles the log density once more.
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
    callbacks = list(callbacks or ())
    if tolerance is not None:
        if options.get("score") is False or not inference.objective.op.returns_loss:
            raise ValueError("tolerance needs the ELBO, which score=False and SVGD do not give.")
        callbacks.append(Settling(tolerance, inference.approx))
    run = Checkpointing(inference, checkpoint, every, callbacks, options.get("more_replacements"))
    inference.objective.step_function = partial(_noted_step_function, inference.objective)
    inference.objective.updates = _with_rule(inference.objective, from_config(rule))
    try:
        inference.fit(0, callbacks=[run], progressbar=False, **options)  # Only compiles.
    finally:
        del inference.objective.updates
    run.resume()
    approx, extends, takes_steps = inference.approx, 0 < run.calls < n, run.calls < n
    earlier = {p: p.get_value() for p in approx.params}
    if takes_steps:
        theme = {x: options[x] for x in options.keys() & {"progressbar_theme"}}
        inference.refine(n - run.calls, progressbar=progressbar, **theme)
    # Only now, since a callback may have changed the model's data.
    judge = Judge.of(approx, options.get("compile_kwargs")) if n and (verdict or extends) else None
    if judge and extends and judge.is_worse_than(earlier):
        for p, value in earlier.items():
            overwrite(p, value)
        message = "The further steps lowered the ELBO, so the checkpoint's fit was kept."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    if takes_steps:
        run.save()
        if (seen := metrics(approx)).get("skipped") and not seen["step"]:
            raise FloatingPointError(
                "The guard skipped every step, so nothing was fitted. "
                "Look for NaN in the data, and check the starting point."
            )
    approx.hist = inference.hist
    for p in approx.params:
        overwrite(p, np.asarray(p.get_value()))  # JAX mode leaves its own arrays there.
    if judge and verdict:
        (record,) = approx.optrules_records
        record.figures = metrics(approx)["step"], judge.figures(progressbar)
    return approx


def _inference(
    method: "str | pm.Inference",
    model: "pm.Model | None",
    inf_kwargs: dict[str, object],
    given: Mapping[str, object],
) -> "pm.Inference":
    import pymc as pm

    if isinstance(method, pm.variational.Inference):
        return method
    if (name := str(method).lower()) not in _METHODS:
        raise ValueError(f"method cannot be {method!r}. {suggestion(name, _METHODS)}")
    if given["start_sigma"] is not None and name != "advi":
        raise ValueError('start_sigma needs method="advi".')
    settings = inf_kwargs | {key: value for key, value in given.items() if value is not None}
    return getattr(pm, _METHODS[name])(model=pm.modelcontext(model), **settings)


def _noted_step_function(objective: "ObjectiveFunction", **options: object) -> Function:
    """It stays on the inference, so that the approximation also follows its later, plain fits."""
    step = type(objective).step_function(objective, **options)
    objective.approx.optrules_records = attached(step.get_shared())
    return step


def _with_rule(objective: "ObjectiveFunction", rule: Rule[...]) -> Callable[..., Any]:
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
        guarded = any(isinstance(x, Rule) and x.definition.guards for x in walk(rule))
        if guarded and result.loss is not None:  # PyMC stops at NaN, even if the step was skipped.
            result.loss = pt.switch(pt.isnan(result.loss), np.inf, result.loss)
        return result

    return updates
