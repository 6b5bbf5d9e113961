"""`approximate`: a Gaussian posterior with nothing to tune, and a verdict on it."""

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from optrules.defining.kinds import Integer
from optrules.minimizing.convergence import ConvergenceWarning, Progress, is_interrupt
from optrules.variational.ascent import Ascent
from optrules.variational.bambi_models import BambiModel, is_bambi
from optrules.variational.density import Density, InitialValues, continuous_model, first_point
from optrules.variational.verdict import Verdict, judge

if TYPE_CHECKING:
    import arviz
    import pymc as pm

_ALL_DENSE, _MOST_DENSE = 300, 100


def approximate(
    model: "pm.Model | None" = None,
    *,
    draws: int = 1000,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
    initvals: InitialValues | None = None,
    rank: int | None = None,
    compile_kwargs: Mapping[str, object] | None = None,
) -> "arviz.InferenceData":
    """Fit a Gaussian with correlations to a PyMC model's posterior, in its unconstrained space.

    It needs no learning rate or number of steps. If the fit is not to be trusted, it gives a
    `ConvergenceWarning` that names the worst variables. Ctrl-C returns the fit so far.

    Args:
        model: The model, unless you are inside its `with` block. It may be a Bambi model.
        draws: How many draws to return, as one chain.
        random_seed: A seed or a NumPy generator.
        progressbar: Whether to show progress on a long fit.
        initvals: Starting values by variable, as for `pm.sample`.
        rank: How many unknowns may have any correlations, those of the smallest variables first.
            The rest depend only on those. It is all of them up to 300 unknowns. Past that, it is
            as many whole variables as fit in 100.
        compile_kwargs: Passed to `pytensor.function`, such as a `mode`.

    Returns:
        What `pm.sample` returns. `posterior.attrs` has `converged` and `reliable` as 1 or 0, the
            `elbo`, `pareto_k`, the fit's `gradient_evaluations`, and the `check_evaluations` that
            were made on its draws.
    """
    draws = Integer(1).clean(draws, "draws")
    rank = None if rank is None else Integer(0).clean(rank, "rank")
    bambi = BambiModel(model) if is_bambi(model) else None
    model = continuous_model(bambi.inner if bambi else model, "approximate")
    rng = np.random.default_rng(random_seed)
    density = Density(model, first_point(model, initvals, rng), compile_kwargs=compile_kwargs)
    if density.is_random:
        raise ValueError(
            "This model's log density is random, as it is with pm.Minibatch. Use optrules.fit, or "
            "give approximate all the data."
        )
    density.require_finite_start()

    verdict, used = Verdict(math.nan, math.nan, False, ["it was interrupted"]), None
    with Progress(progressbar) as progress:
        ascent = Ascent(density, _dense_entries(density, rank), rng, progress)
        try:
            ascent.run()
            used = density.evaluations
            verdict = judge(density, ascent.q, rng, progress)
        except (KeyboardInterrupt, SystemError) as error:
            if not is_interrupt(error):
                raise
    q, used = ascent.q, used or density.evaluations
    reliable = ascent.converged and not verdict.faults
    if not reliable:
        message = _advice(ascent.converged, verdict, q.dense.size < q.mean.size)
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    with np.errstate(all="ignore"):
        values = density.variables(q.points(rng.standard_normal((draws, q.mean.size))))
    # netCDF has no bool.
    figures: dict[str, float] = {"converged": int(ascent.converged), "reliable": int(reliable)}
    figures |= {"gradient_evaluations": used, "check_evaluations": density.evaluations - used}
    figures |= {"elbo": verdict.elbo, "pareto_k": verdict.pareto_k}
    if bambi is None:
        return as_posterior(model, values, figures)
    bambi.uncentre_intercepts(values)
    data = as_posterior(model, bambi.reported(values), figures)
    bambi.arrange(data)
    return data


def as_posterior(
    model: "pm.Model", values: dict[str, np.ndarray], attrs: dict[str, float]
) -> "arviz.InferenceData":
    """PyMC takes a dict of draws only as a prior. It then adds the dims and the data."""
    import pymc as pm

    data = pm.to_inference_data(prior=values, model=model)
    if hasattr(data, "add_groups"):  # An InferenceData, before PyMC 6.
        data.add_groups(posterior=data.prior)
        del data.prior
    else:
        data["posterior"] = data["prior"].to_dataset()
        del data["prior"]
    data["posterior"].attrs.update(attrs)
    return data


def _dense_entries(density: Density, rank: int | None) -> np.ndarray:
    sizes = np.array([math.prod(shape) for shape in density.shapes.values()])
    if rank is None:
        totals = np.cumsum(np.sort(sizes))
        rank = (
            totals[-1] if totals[-1] <= _ALL_DENSE else totals[totals <= _MOST_DENSE].max(initial=0)
        )
    return np.sort(np.argsort(np.repeat(sizes, sizes), kind="stable")[:rank])


def _advice(converged: bool, verdict: Verdict, is_low_rank: bool) -> str:
    worst = f" The worst: {'; '.join(verdict.faults)}." if verdict.faults else ""
    wider = " A larger rank= allows more correlations." if is_low_rank else ""
    if not converged:
        return (
            f"The fit did not converge.{worst} The posterior may be improper or far from Gaussian. "
            f"Try tighter priors, other initvals=, or pm.sample.{wider}"
        )
    return (
        f"This Gaussian does not match the posterior.{worst} Try centring the predictors, "
        f"switching between the centred and non-centred form of a hierarchy, or pm.sample.{wider}"
    )
