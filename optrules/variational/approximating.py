"""`approximate`: a posterior with nothing to tune."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import numpy as np

from optrules.defining.kinds import Integer
from optrules.defining.spelling import suggestion
from optrules.minimizing.convergence import ConvergenceWarning, Progress, is_interrupt
from optrules.variational.ascent import Ascent
from optrules.variational.bambi_models import BambiModel, is_bambi
from optrules.variational.chains import Chains, representative
from optrules.variational.comparing import OwnDraws, at_own_draws, is_all_but_exact
from optrules.variational.density import Density, InitialValues, continuous_model, first_point
from optrules.variational.funnels import funnel_of
from optrules.variational.nuts import Draws, NutsSettings, sampler_name
from optrules.variational.other_modes import MOST_MODES, fits_of_modes
from optrules.variational.results import as_inference_data
from optrules.variational.whitened import Whitened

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
    var_names: Sequence[str] | None = None,
    max_draws: int = 50_000,
    rank: int | None = None,
    compile_kwargs: Mapping[str, object] | None = None,
) -> "arviz.InferenceData":
    """Draws from a PyMC model's posterior, with nothing to tune.

    It fits a Gaussian to each mode that it finds, and then runs NUTS in the space that those
    whiten, until the draws pass its checks. If they never do, it gives a `ConvergenceWarning` that
    says why. Ctrl-C returns what it has so far.

    Args:
        model: The model, unless you are inside its `with` block. It may be a Bambi model.
        draws: How many draws to return in all. They come as four chains, if they divide by 4.
        random_seed: A seed or a NumPy generator.
        progressbar: Whether to show progress on a long fit.
        initvals: Starting values by variable, as for `pm.sample`.
        var_names: The variables and deterministics to return, if not all.
        max_draws: NUTS stops after so many, or after `draws` if that is more. With 0, the draws
            come from the first Gaussian, unchecked and with no warning.
        rank: How many unknowns may have any correlations in a Gaussian, those of the smallest
            variables first. It is all of them up to 300 unknowns. Past that, it is as many whole
            variables as fit in 100.
        compile_kwargs: Passed to `pytensor.function`, such as a `mode`.

    Returns:
        What `pm.sample` returns. In `posterior.attrs`, `method` says what gave the draws, and
            `reliable` is 1 if they passed the checks.
    """
    from threadpoolctl import threadpool_limits

    draws, max_draws = Integer(1).clean(draws, "draws"), Integer(0).clean(max_draws, "max_draws")
    rank = None if rank is None else Integer(0).clean(rank, "rank")
    bambi = BambiModel(model) if is_bambi(model) else None
    model = continuous_model(bambi.inner if bambi else model, "approximate")
    names = _chosen_names(model, var_names, bambi)
    rng = np.random.default_rng(random_seed)
    point = first_point(model, initvals, rng)
    density = Density(model, point, compile_kwargs=compile_kwargs, seed=int(rng.integers(2**30)))
    density.unroll_angles()
    if density.is_random:
        raise ValueError(
            "This model's log density is random, as it is with pm.Minibatch. Use optrules.fit, or "
            "give approximate all the data."
        )
    with Progress(progressbar) as progress, np.errstate(all="ignore"), ExitStack() as threads:
        progress.show("Compiling", at_once=True)
        density.require_finite_start()
        threads.enter_context(threadpool_limits(None if density.is_costly else 1, "blas"))
        stages = _Stages(density, _dense_entries(density, rank), rng, progress)
        try:
            stages.run(draws, max_draws)
        except (KeyboardInterrupt, SystemError) as error:
            if not is_interrupt(error):
                raise
            stages.faults = ["It was interrupted."]
        stats = stages.draws(draws)
        needed = [*names, *(x for x in bambi.slopes if x not in names)] if bambi else names
        values = density.variables(stats.pop("points"), needed)
    if stages.faults:
        message = f"These draws may not be the posterior's. {' '.join(stages.faults)}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    if bambi:
        bambi.uncentre_intercepts(values)
    data = as_inference_data(model, {x: values[x] for x in names}, stats, stages.attrs())
    if bambi:
        bambi.arrange(data)
    return data


class _Stages:
    """Whenever it stops, `draws` gives the best that it has."""

    def __init__(
        self, density: Density, dense: np.ndarray, rng: np.random.Generator, progress: Progress
    ) -> None:
        self._density, self._rng, self._progress = density, rng, progress
        self._ascent, self._own = Ascent(density, dense, rng, progress), OwnDraws()
        self._chains: Chains | None = None
        self._modes, self._to_fit, self._is_checked, self._is_sampled = 1, 0, False, False
        self.faults: list[str] = []

    def run(self, draws: int, max_draws: int) -> None:
        density, rng, ascent = self._density, self._rng, self._ascent
        ascent.run()
        if max_draws:
            fits = fits_of_modes(density, ascent, rng, self._progress)
            ascent.q, self._modes = fits[0].q, len(fits)
        self._to_fit, self._own = density.evaluations, at_own_draws(density, ascent.q, 200, rng)
        if not max_draws:
            return
        if len(fits) == 1:
            target = self._around_the_fit()
        else:
            target = Whitened(density, [x.q for x in fits], [x.elbo for x in fits])
        self._chains = chains = Chains(target, rng, self._progress)
        if density.is_costly and len(fits) == 1 and self._own.is_level:
            chains.extend(NutsSettings(tune=10, draws=15, max_depth=3))
            points = chains.kept["points"].reshape(chains.count, -1)
            if not chains.kept["diverging"].any() and is_all_but_exact(density, ascent.q, points):
                self._is_checked, self._chains = True, None
                return
        self.faults = chains.run(draws, max_draws, self._refitted if target.funnel else None)
        self._is_checked = True
        if len(fits) > MOST_MODES:
            self.faults.append(
                f"It has more than {MOST_MODES} modes, so some may be missing. Order any parts "
                "that can swap places, and fix any signs that can flip."
            )

    def _refitted(self, start: np.ndarray) -> Whitened:
        """A funnel is straightened only near the fit, which may have stopped far along a ridge."""
        ascent = Ascent(self._density, self._ascent.q.dense, self._rng, self._progress, start)
        with suppress(ValueError):  # The density may not be finite at a mean of draws.
            ascent.run()
            self._ascent = ascent
        return self._around_the_fit()

    def _around_the_fit(self) -> Whitened:
        q, funnel = funnel_of(self._density, self._ascent.q, self._rng)
        return Whitened(self._density, [q], [0], funnel)

    def draws(self, count: int) -> Draws:
        """The unconstrained "points", and the sampler's statistics."""
        chains, q = self._chains, self._ascent.q
        self._is_sampled = chains is not None and chains.count >= count
        if chains is None or not self._is_sampled:
            points = q.points(self._rng.standard_normal((count, q.mean.size)))
            return {"points": points, "diverging": np.zeros(count, bool)}
        places = representative(chains.kept.pop("values"), count, self._rng)
        return {name: x.reshape(-1, *x.shape[2:])[places] for name, x in chains.kept.items()}

    def attrs(self) -> dict[str, float | str]:
        reliable, to_fit = self._is_checked and not self.faults, self._to_fit
        to_fit = to_fit or self._density.evaluations
        return {
            "method": f"NUTS ({sampler_name()})" if self._is_sampled else "Gaussian",
            "reliable": int(reliable),  # netCDF has no bool.
            "converged": int(reliable if self._is_sampled else self._ascent.converged),
            "modes": self._modes,
            "elbo": self._own.elbo,
            "pareto_k": self._own.pareto_k,
            "gradient_evaluations": to_fit,
            "check_evaluations": self._density.evaluations - to_fit,
        }


def _chosen_names(
    model: "pm.Model", var_names: Sequence[str] | None, bambi: BambiModel | None
) -> list[str]:
    names = [x.name for x in model.unobserved_RVs]
    if var_names is None:
        return bambi.reported(names) if bambi else names
    chosen = list(dict.fromkeys([var_names] if isinstance(var_names, str) else var_names))
    for name in (x for x in chosen if x not in names):
        raise ValueError(
            f"The model has no unobserved variable {name!r}. {suggestion(name, names)}"
        )
    return chosen


def _dense_entries(density: Density, rank: int | None) -> np.ndarray:
    sizes = np.array([math.prod(shape) for shape in density.shapes.values()])
    if rank is None:
        totals = np.cumsum(np.sort(sizes))
        rank = (
            totals[-1] if totals[-1] <= _ALL_DENSE else totals[totals <= _MOST_DENSE].max(initial=0)
        )
    return np.sort(np.argsort(np.repeat(sizes, sizes), kind="stable")[:rank])
