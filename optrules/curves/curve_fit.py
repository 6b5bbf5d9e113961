"""`curve_fit`."""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from optrules.curves import given
from optrules.curves.curve_problem import LOSSES, CurveProblem, Observations
from optrules.curves.fitted import CurveFit
from optrules.curves.in_pieces import InPieces
from optrules.curves.models import CurveModel
from optrules.defining.spelling import suggestion
from optrules.minimizing.convergence import ConvergenceWarning
from optrules.minimizing.loop import check_limits, run
from optrules.minimizing.on_arrays import solver_points
from optrules.minimizing.uncertainty import Uncertainty, from_jacobian
from optrules.solvers.levenberg_marquardt import levenberg_marquardt

# The problem gives the residuals, so this variable only says their dtype.
_POINTS_FROM = partial(solver_points, levenberg_marquardt(residuals=pt.dvector()))
_MOST_NOISE = 2e-3
_TOO_NOISY = (
    "f is too noisy to settle a fit: the least change in a parameter makes it jump. Tighten the "
    "tolerances of any solver in it, or fix its random draws."
)


def curve_fit(
    f: Callable[..., Any],
    x: object,
    y: ArrayLike,
    p0: given.Start = None,
    sigma: ArrayLike | None = None,
    absolute_sigma: bool = False,
    *,
    bounds: given.Limits | None = None,
    fixed: Collection[str] | Mapping[str, float] = (),
    loss: str = "linear",
    f_scale: float = 1.0,
    nan_policy: str | None = None,
    tolerance: float | None = None,
    max_steps: int = 10_000,
    **scipy_options: object,
) -> CurveFit:
    """Fit `f(x, a, b, ...)` to y by least squares. The result unpacks as `values, covariance`.

    The arguments mean what they do in `scipy.optimize.curve_fit`. If it does not converge, it gives
    a `ConvergenceWarning`, and the result says why.

    Args:
        f: The model, written with NumPy's functions or PyTensor's.
        x: An array, a list or a pandas column. Any other object goes to `f` as it is.
        y: The data.
        p0: The starting values, in order or by name. One that is left out starts at 1.
        sigma: The SD of each point, or their covariance matrix.
        absolute_sigma: Whether `sigma` sets the size of the errors, and not only the weights.
        bounds: `(lows, highs)`, or a dict from names to `(low, high)`, with None for no bound.
        fixed: The names of parameters to hold at their start, or a dict of values to hold them at.
        loss: "linear", or the robust "huber", "soft_l1", "cauchy" or "arctan".
        f_scale: The weighted residual past which a robust loss takes a point for an outlier.
        nan_policy: "omit" drops the points at which x or y is NaN or infinite.
        tolerance: As for `minimize`.
        max_steps: The most iterations.
        **scipy_options: `maxfev` or `max_nfev` sets `max_steps`. Those that only tune SciPy's
            solvers, such as `method`, `jac` and `ftol`, have no effect.
    """
    max_steps = given.most_steps(max_steps, scipy_options)
    check_limits(tolerance, max_steps)
    if loss not in LOSSES:
        raise ValueError(f"loss cannot be {loss!r}. {suggestion(loss, LOSSES)}")
    if not 0 < f_scale < np.inf:
        raise ValueError(f"f_scale must be a finite number above 0, not {f_scale}.")
    p0 = given.as_start(f, p0)
    held = given.held_values(f, fixed, p0)
    names = given.parameter_names(f, p0, list(held))
    low, high = given.limits(bounds, names)
    start = given.start_within(p0, names, low, high)
    given.require_known(list(held), names, "fixed")
    for name, value in held.items():
        i = names.index(name)
        start[i] = low[i] = high[i] = start[i] if value is None else value
    with np.errstate(all="ignore"):
        data = given.observations(given.as_x(x, f, start), y, sigma, nan_policy)
    if data.y.size < max(count := int(np.sum(low < high)), 1):
        raise ValueError(f"There are {count} parameters to fit, but only {data.y.size} points.")

    def problem_for(part: Observations) -> CurveProblem:
        model = CurveModel(f, part.x, start)
        if model.shape not in ((), (1,), part.y.shape):
            raise ValueError(f"f returns shape {model.shape}, but y has shape {part.y.shape}.")
        found = CurveProblem(model, part, loss, f_scale)
        found.start, found.labels, found.bounds = start, names, (low, high)
        return found

    solve = partial(run, tolerance=tolerance, max_steps=max_steps, progressbar=False)
    with np.errstate(all="ignore"):
        problem = problem_for(data)
        first = InPieces.of(problem, data, problem_for) or problem
        result, end = solve(first, _POINTS_FROM)
        if not first.is_faithful(end.x):
            problem.model.call_plainly()
            result, end = solve(problem, _POINTS_FROM)
        information, curve = problem.information(end), problem.model(end.x)
    if problem.eps > _MOST_NOISE:
        result = replace(result, converged=False, reason="stalled", message=_TOO_NOISY)
    if not result.converged:
        text = f"curve_fit did not converge. {result.message}"
        warnings.warn(text, ConvergenceWarning, stacklevel=2)

    def estimate() -> Uncertainty:
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, ())
        return from_jacobian(
            problem,
            shapes,
            end.x,
            information,
            end.loss,
            data.y.size,
            is_absolute=absolute_sigma,
        )

    params = dict(zip(names, end.x.tolist(), strict=True))
    fit = CurveFit(
        **vars(result), values=end.x.copy(), params=params, exact_derivatives=problem.model.is_exact
    )
    return fit.attached(f, data, (low, high), curve).with_uncertainty(estimate)
