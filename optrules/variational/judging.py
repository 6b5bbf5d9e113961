"""The verdict on one of PyMC's own approximations, for `fit`."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from optrules.minimizing.convergence import ConvergenceWarning, Progress
from optrules.variational.chains import CHAINS, Chains
from optrules.variational.comparing import at_own_draws, worst_variables
from optrules.variational.density import Density
from optrules.variational.diagnostics import diagnose
from optrules.variational.gaussian import Gaussian
from optrules.variational.nuts import NutsSettings
from optrules.variational.whitened import Whitened

if TYPE_CHECKING:
    import pymc as pm

_DRAWS, _NOT_FINITE = 1000, "the log density is not finite at some of the draws"


class Judge:
    """It knows the mean-field and full-rank families, with one group for the whole model."""

    def __init__(
        self, approx: "pm.Approximation", compile_kwargs: Mapping[str, object] | None
    ) -> None:
        from pymc.model.transform.basic import remove_minibatched_nodes

        self._approx, (self._group,) = approx, approx.groups
        point = {name: np.zeros(shape) for name, _, shape, _ in self._group.ordering.values()}
        options = {x: value for x, value in (compile_kwargs or {}).items() if x == "mode"}
        self._density = Density(approx.model, point, compile_kwargs=options)
        if self._density.is_random:
            self._density = Density(
                remove_minibatched_nodes(approx.model), point, compile_kwargs=options
            )

    @classmethod
    def of(
        cls, approx: "pm.Approximation", compile_kwargs: Mapping[str, object] | None
    ) -> "Judge | None":
        names = [set(group.shared_params or ()) for group in approx.groups]
        if names not in ([{"mu", "rho"}], [{"mu", "L_tril"}]):
            return None
        try:
            found = cls(approx, compile_kwargs)
            if found._density.is_random:
                return None
            found._density(found._density.start[None])
        except ValueError:  # The model's shapes fit only a minibatch, and not all the data.
            return None
        return found

    def elbo(self) -> float:
        """On the same draws each time, so that two fits can be compared."""
        q = self._gaussian()
        half = np.random.default_rng(0).standard_normal((100, q.mean.size))
        with np.errstate(all="ignore"):
            value = self._density(q.points(np.vstack([half, -half])))[0].mean() + q.entropy
        return float(np.nan_to_num(value, nan=-np.inf))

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
        faults = worst_variables(density.variables(fitted), density.variables(better), _DRAWS / 2)
        if not faults and (not sizes.min() > _DRAWS / 10 or chains.kept["diverging"].mean() > 0.01):
            name = density.labels[np.nan_to_num(sizes).argmin()]
            return [f"the posterior of {name} is too far from Gaussian to check"]
        return faults

    def _gaussian(self) -> Gaussian:
        values = {
            x: np.array(p.get_value(), "float64") for x, p in self._group.shared_params.items()
        }
        mean = values["mu"]
        if "rho" in values:
            sd = np.logaddexp(0, values["rho"])
            return Gaussian(mean, np.arange(0), np.zeros((mean.size, 0)), sd, np.log(sd).sum())
        factor = np.zeros((mean.size, mean.size))
        factor[np.tril_indices(mean.size)] = values["L_tril"]
        np.fill_diagonal(factor, sd := np.logaddexp(0, factor.diagonal()))
        return Gaussian(mean, np.arange(mean.size), factor, 0 * sd, np.log(sd).sum())
