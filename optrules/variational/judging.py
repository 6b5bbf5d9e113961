"""The verdict on one of PyMC's own approximations, for `fit`."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from optrules.minimizing.convergence import ConvergenceWarning, Progress
from optrules.variational.density import Density
from optrules.variational.gaussian import Gaussian
from optrules.variational.verdict import judge

if TYPE_CHECKING:
    import pymc as pm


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
        q = self._gaussian()
        with Progress(progressbar) as progress:
            verdict = judge(self._density, q, np.random.default_rng(0), progress)
        worst = f" The worst: {'; '.join(verdict.faults)}." if verdict.faults else ""
        if not verdict.stationary:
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
        if not (reliable := verdict.stationary and not verdict.faults):
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        figures = {"elbo": verdict.elbo, "pareto_k": verdict.pareto_k}
        return {**figures, "converged": verdict.stationary, "reliable": reliable}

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
