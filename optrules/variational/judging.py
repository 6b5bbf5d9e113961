"""The verdict on one of PyMC's own approximations, for `fit`."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from optrules.graph import Tensor
from optrules.minimizing.convergence import ConvergenceWarning, Progress
from optrules.variational.callbacks import batches_in_data
from optrules.variational.chains import CHAINS, Chains
from optrules.variational.comparing import at_own_draws, worst_variables
from optrules.variational.density import Density, is_random
from optrules.variational.diagnostics import diagnose
from optrules.variational.gaussian import Gaussian
from optrules.variational.nuts import NutsSettings
from optrules.variational.whitened import Whitened

if TYPE_CHECKING:
    import pymc as pm

Values = Mapping[Tensor, np.ndarray]
_DRAWS, _NOT_FINITE = 1000, "the log density is not finite at some of the draws"


class Judge:
    """It knows the mean-field and full-rank families, with one group for the whole model."""

    def __init__(self, approx: "pm.Approximation", density: Density) -> None:
        (self._group,), self._density = approx.groups, density

    @classmethod
    def of(
        cls, approx: "pm.Approximation", compile_kwargs: Mapping[str, object] | None
    ) -> "Judge | None":
        """None for another family, or unless the model has all the data."""
        names = [set(group.shared_params or ()) for group in approx.groups]
        if names not in ([{"mu", "rho"}], [{"mu", "L_tril"}]):
            return None
        point = {name: np.zeros(shape) for name, _, shape, _ in approx.groups[0].ordering.values()}
        options = {x: value for x, value in (compile_kwargs or {}).items() if x == "mode"}
        try:
            density = Density(approx.model, point, compile_kwargs=options)
            if is_random([approx.model.potentiallogp]):  # Its minibatch is scaled by hand.
                return None
            if density.is_random:
                density = Density(_without_minibatches(approx.model), point, compile_kwargs=options)
            elif batches_in_data(approx) > 1:  # The user swaps the batches.
                return None
            density(density.start[None])
        except (ValueError, IndexError, AssertionError):  # Its shapes fit only a minibatch.
            return None
        return None if density.is_random else cls(approx, density)

    def is_worse_than(self, earlier: Values) -> bool:
        """Whether the fit has a lower ELBO than it has with these values, by more than a nat."""
        return self._elbo(self._gaussian()) < self._elbo(self._gaussian(earlier)) - 1

    def figures(self, progressbar: bool) -> dict[str, float]:
        """What `metrics` shows. It warns if the fit is not to be trusted."""
        q, rng, density = self._gaussian(), np.random.default_rng(0), self._density
        with Progress(progressbar) as progress, np.errstate(all="ignore"):
            own = at_own_draws(density, q, _DRAWS, rng)
            faults = self._faults(q, rng, progress) if np.isfinite(own.elbo) else [_NOT_FINITE]
        worst = f" The worst: {'; '.join(faults)}." if faults else ""
        if not own.is_level:
            message = (
                f"The fit has not converged.{worst} Take more steps, or use optrules.approximate."
            )
        elif q.dense.size:
            message = (
                f"A Gaussian cannot hold this posterior, or the fit is not yet there.{worst} "
                "Try optrules.approximate or pm.sample."
            )
        else:
            message = (
                f"Mean-field cannot hold this posterior.{worst} Use optrules.approximate, which "
                "fits the correlations."
            )
        if not (reliable := own.is_level and not faults):
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        figures = {"elbo": own.elbo, "pareto_k": own.pareto_k}
        return {**figures, "converged": own.is_level, "reliable": reliable}

    def _faults(self, q: Gaussian, rng: np.random.Generator, progress: Progress) -> list[str]:
        """Against a short run of NUTS that starts from the fit."""
        density, chains = self._density, Chains(Whitened(self._density, [q], [0]), rng, progress)
        chains.extend(NutsSettings(tune=50, draws=_DRAWS // CHAINS, max_depth=5))
        sizes = diagnose(chains.kept["points"], chains.kept["values"]).size
        better = chains.kept["points"].reshape(-1, q.mean.size)
        fitted = q.points(rng.standard_normal(better.shape))
        draws = density.variables(fitted), density.variables(better)
        faults = worst_variables(*draws, _DRAWS / 2, density.labels)
        if not faults and (not sizes.min() > _DRAWS / 10 or chains.kept["diverging"].mean() > 0.01):
            name = density.labels[np.nan_to_num(sizes).argmin()]
            return [f"the posterior of {name} is too far from Gaussian to check"]
        return faults

    def _elbo(self, q: Gaussian) -> float:
        """On the same draws each time, so that two fits can be compared."""
        half = np.random.default_rng(0).standard_normal((100, q.mean.size))
        with np.errstate(all="ignore"):
            value = self._density(q.points(np.vstack([half, -half])))[0].mean() + q.entropy
        return float(np.nan_to_num(value, nan=-np.inf))

    def _gaussian(self, given: Values | None = None) -> Gaussian:
        values = {
            name: np.array(given[p] if given else p.get_value(), "float64")
            for name, p in self._group.shared_params.items()
        }
        mean = values["mu"]
        if "rho" in values:
            sd = np.logaddexp(0, values["rho"])
            return Gaussian(mean, np.arange(0), np.zeros((mean.size, 0)), sd, np.log(sd).sum())
        factor = np.zeros((mean.size, mean.size))
        factor[np.tril_indices(mean.size)] = values["L_tril"]
        np.fill_diagonal(factor, sd := np.logaddexp(0, factor.diagonal()))
        return Gaussian(mean, np.arange(mean.size), factor, 0 * sd, np.log(sd).sum())


def _without_minibatches(model: "pm.Model") -> "pm.Model":
    """PyMC refuses to copy a model that has initial values, and a verdict needs none."""
    from pymc.model.transform.basic import remove_minibatched_nodes

    starts = dict(model.rvs_to_initial_values)
    model.rvs_to_initial_values.update(dict.fromkeys(starts))
    try:
        return remove_minibatched_nodes(model)
    finally:
        model.rvs_to_initial_values.update(starts)
