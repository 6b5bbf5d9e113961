"""`find_map`."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from optrules.minimizing.convergence import ConvergenceWarning
from optrules.minimizing.loop import check_limits, run
from optrules.minimizing.on_arrays import solver_points
from optrules.minimizing.problem import NOISE, Point, Problem, no_bounds
from optrules.solvers.lbfgs import lbfgs
from optrules.variational.bambi_models import BambiModel, is_bambi
from optrules.variational.density import Density, InitialValues, continuous_model, first_point

if TYPE_CHECKING:
    import pymc as pm

_NO_MODE = (
    " The density still rises as {names} nears the edge of its support, so the model may have no "
    "mode, as in a funnel. Then use optrules.approximate or pm.sample."
)
_FAR = 5  # In the unconstrained space, where that is a factor of 150 in a scale or in odds.


def find_map(
    model: "pm.Model | None" = None,
    *,
    initvals: InitialValues | None = None,
    include_transformed: bool = True,
    tolerance: float | None = None,
    max_steps: int = 10_000,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
    compile_kwargs: Mapping[str, object] | None = None,
) -> dict[str, np.ndarray]:
    """The mode of a PyMC model's posterior density, as `pm.find_MAP` returns it.

    That is a dict with each free variable, its transformed value, and each deterministic. If
    `lbfgs` does not converge, it gives a `ConvergenceWarning` and the best point that it found.

    Args:
        model: The model, unless it is the current one. It may be a Bambi model.
        initvals: Starting values by variable or name, as for `pm.sample`.
        include_transformed: Whether the dict has values such as `sigma_log__`.
        tolerance: As for `minimize`, in the unconstrained space.
        max_steps: The most iterations.
        random_seed: For starting values that are drawn from the prior.
        progressbar: Whether a run that takes more than two seconds shows its progress.
        compile_kwargs: Passed to `pytensor.function`, such as `{"mode": "JAX"}`.
    """
    check_limits(tolerance, max_steps)
    bambi = BambiModel(model) if is_bambi(model) else None
    model = continuous_model(bambi.inner if bambi else model, "find_map")
    point = first_point(model, initvals, np.random.default_rng(random_seed))
    density = Density(model, point, jacobian=False, compile_kwargs=compile_kwargs)
    if density.is_random:
        raise ValueError("find_map needs all the data at once. Give the model without minibatches.")
    density.require_finite_start()
    problem = _NegativeLogDensity(density, np.result_type("float32", *point.values()).name)
    points_from = partial(solver_points, lbfgs(memory=30))
    solve = partial(run, problem, points_from, tolerance=tolerance, progressbar=progressbar)
    result, best = solve(max_steps=max_steps)
    advice = ""
    if not result.converged and result.reason != "interrupted":
        # The unconstrained space never reaches a mode on the edge of the support.
        on_edge, rising = _edges(problem, density, best.x, tolerance or 1e-6)
        if rising.any():
            advice = _NO_MODE.format(names=problem.labels[rising.argmax()])
        elif on_edge.any():
            problem.hold(best.x, on_edge)
            result, best = solve(max_steps=max_steps - result.steps)
    if not result.converged:
        text = f"find_map did not converge. {result.message}{advice}"
        warnings.warn(text, ConvergenceWarning, stacklevel=2)
    names = [x.name for x in model.unobserved_value_vars] if include_transformed else None
    values = density.variables(best.x[None], names)
    if bambi:
        bambi.uncentre_intercepts(values)
    return {name: x[0, ...] for name, x in values.items()}


class _NegativeLogDensity(Problem):
    def __init__(self, density: Density, dtype: str) -> None:
        self._density, self.dtype = density, dtype
        self.start, self.labels = density.start, density.labels
        self.bounds = no_bounds(len(self.start))

    def as_written(self, x: np.ndarray) -> Point:
        x = x.astype(self.dtype).astype("float64")
        (value,), (gradient,) = self._density(x[None])
        self.evaluations += 1
        return Point(x, -float(value), -gradient)

    def hold(self, x: np.ndarray, entries: np.ndarray) -> None:
        """Start from x, and keep these of its entries."""
        self.start = x
        for bound in self.bounds:
            bound[entries] = x[entries]


def _edges(
    problem: Problem, density: Density, x: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Of the entries at the edge of their support, those where the density is level, or rises."""
    values_at, (level, rising) = density.constrained, np.zeros((2, len(x)), bool)
    candidates = (abs(x) > _FAR) & density.is_transformed
    with np.errstate(all="ignore"):
        here, values = problem(x), values_at(x)
        slack = max(tolerance, NOISE * problem.eps * abs(here.loss))
        for i in np.flatnonzero(candidates):
            outward = np.eye(1, len(x), i)[0] * np.sign(x[i])
            first, second = (values_at(x + length * outward) for length in (1, 2))
            if abs(second - first).max() <= abs(first - values).max() / 2:
                slope = here.gradient @ outward
                level[i] = (
                    abs(slope) <= slack and problem.loss_at(x + _FAR * outward) <= here.loss + slack
                )
                rising[i] = slope < -0.1
    return level, rising
