"""`find_map`."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from optrules.core.convergence import ConvergenceWarning
from optrules.minimizing.eager import eager_points
from optrules.minimizing.problem import Point, Problem
from optrules.minimizing.running import check_limits, run
from optrules.solvers.lbfgs import lbfgs
from optrules.variational.density import Density, continuous_model, first_point

_NO_MODE = (
    " The model may have no mode, as when a scale can shrink to zero in a funnel. Then use "
    "optrules.approximate or pm.sample."
)


def find_map(
    model: Any = None,
    *,
    initvals: Any = None,
    include_transformed: bool = True,
    tolerance: float | None = None,
    max_steps: int = 10_000,
    random_seed: Any = None,
    progressbar: bool = True,
    compile_kwargs: dict[str, Any] | None = None,
) -> dict[str, np.ndarray]:
    """The mode of a PyMC model's posterior density, as `pm.find_MAP` returns it.

    That is a dict with each free variable, its transformed value, and each deterministic. If
    `lbfgs` does not converge, it gives a `ConvergenceWarning` and the best point that it found.

    Args:
        model: The model, unless it is the current one.
        initvals: Starting values by variable or name, as for `pm.sample`.
        include_transformed: Whether the dict has values such as `sigma_log__`.
        tolerance: As for `minimize`, in the unconstrained space.
        max_steps: The most iterations.
        random_seed: For starting values that are drawn from the prior.
        progressbar: Whether a run that takes more than two seconds shows its progress.
        compile_kwargs: Passed to `pytensor.function`, such as `{"mode": "JAX"}`.
    """
    check_limits(tolerance, max_steps)
    model = continuous_model(model, "find_map")
    point = first_point(model, initvals, np.random.default_rng(random_seed))
    density = Density(model, point, jacobian=False, compile_kwargs=compile_kwargs)
    if density.is_random:
        raise ValueError("find_map needs all the data at once. Give the model without minibatches.")
    density.require_finite_start()
    problem = _Surprise(density, np.result_type("float32", *point.values()).name)
    points_from = partial(eager_points, lbfgs(memory=30), problem, bounds=None)
    result, best = run(
        problem, points_from, tolerance=tolerance, max_steps=max_steps, progressbar=progressbar
    )
    if not result.converged:
        advice = _NO_MODE * (result.reason != "interrupted")
        text = f"find_map did not converge. {result.message}{advice}"
        warnings.warn(text, ConvergenceWarning, stacklevel=2)
    values = density.variables(best[None], transformed=include_transformed)
    return {name: x[0, ...] for name, x in values.items()}


class _Surprise(Problem):
    """The negative log density."""

    def __init__(self, density: Density, dtype: str) -> None:
        self._density, self.dtype = density, dtype
        self.start, self.labels = density.start, density.labels

    def __call__(self, x: np.ndarray) -> Point:
        x = x.astype(self.dtype).astype("float64")
        (value,), (gradient,) = self._density(x[None])
        self.evaluations += 1
        return Point(x, -float(value), -gradient)
