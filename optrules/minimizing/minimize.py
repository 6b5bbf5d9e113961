"""`minimize`."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from optrules.calling.arguments import read_arguments
from optrules.calling.rules import is_rule
from optrules.defining.presets import as_rule
from optrules.graph import Shape, Tensor
from optrules.minimizing.convergence import ConvergenceWarning
from optrules.minimizing.loop import check_limits, run
from optrules.minimizing.on_arrays import solver_of, solver_points
from optrules.minimizing.problem import Compiled, Point, Problem, SharedProblem, SumOfSquares, flat
from optrules.minimizing.restated import Envelope
from optrules.minimizing.result import Result
from optrules.minimizing.uncertainty import Uncertainty, from_hessian, from_jacobian
from optrules.solvers.lbfgs import lbfgs
from optrules.stacks.parameters import as_list, labelled, refuse_shared_memory, shared_parameters
from optrules.stacks.stack import Layer, Stack, resolve
from optrules.tracing.objective import Bounds, bound_vectors
from optrules.wrappers.accumulation import accumulate
from optrules.wrappers.regularization import penalty


def minimize(
    loss: Tensor,
    params: Tensor | Iterable[Tensor] | Mapping[str, Tensor],
    rule: Any = lbfgs,
    *,
    inputs: Mapping[Tensor, ArrayLike] | None = None,
    tolerance: float | None = None,
    max_steps: int = 10_000,
    callback: Callable[[Result], object] | None = None,
    progressbar: bool = True,
    mode: Mode | str | None = None,
) -> Result:
    """Step `rule` until it converges, and leave the best point in the parameters.

    It leaves saddles and maxima by itself. If it does not converge, it gives a
    `ConvergenceWarning`, and the result says why.

    Args:
        loss: A symbolic scalar.
        params: The shared variables to change.
        rule: Any rule or stack, such as `box(lbfgs, 0, 1)` or `levenberg_marquardt(residuals=r)`.
        inputs: Values for the loss's symbolic inputs, by variable.
        tolerance: How far each entry may be from the minimum, as a share of its own size. It is
            1e-6, or 1e-3 in float32.
        max_steps: The most calls of the rule.
        callback: Called after each step, with a result so far. It returns True to stop.
        progressbar: Whether a run that takes more than two seconds shows its progress.
        mode: PyTensor's mode, for the functions that it compiles.
    """
    check_limits(tolerance, max_steps)
    if not is_rule(rule := as_rule(rule)):
        raise TypeError(f"rule must be a rule, such as lbfgs or from_config(name), not {rule!r}.")
    if not isinstance(loss, Variable):
        raise TypeError(f"loss must be a symbolic scalar, not {loss!r}.")
    params = params if isinstance(params, Mapping) else as_list(params)
    found = shared_parameters(labelled(params))
    stack = resolve(rule, found)
    refuse_shared_memory(found, trained := stack.trained)
    grads = read_arguments(loss, found, trained, None).grads
    whole = SharedProblem(loss, [grads[p.position] for p in trained], trained, inputs or {}, mode)
    layers = stack.all_layers
    limits = {x: _fixed_bounds(x) for x in layers if x.definition.projects}
    whole.bounds = low, high = bound_vectors(np, trained, [x for x in limits.values() if x])
    if (low > high).any():
        raise ValueError(f"The bounds of {rule!r} leave no value: a low one is above a high one.")

    problem: Problem = whole
    if _runs_on_arrays(stack) and all(limits.values()):
        base = stack.layers[-1].rule
        if (residuals := base.options.get("residuals")) is not None:
            most = base.options.get("max_entries", np.inf)
            problem = SumOfSquares(whole, base.__name__, residuals, most)
        points_from = partial(solver_points, base)
    else:
        step = whole.compiled(whole.loss_and_grads, updates=rule(loss, params))
        points_from = partial(_compiled_points, step, whole)
    # Every call has the same inputs, so `accumulate` leaves the loss as it is.
    changes = {x.definition for x in layers if x.definition.changes_loss}
    changes.discard(accumulate.definition)
    result, end = run(
        problem,
        points_from,
        tolerance=tolerance,
        max_steps=max_steps,
        progressbar=progressbar,
        callback=callback,
        searches=any(x.definition.searches for x in layers),
        has_minimum=all(limits.values()) and not changes,
        restate=partial(Envelope, whole, layers) if changes <= {penalty.definition} else None,
    )
    if result.reason not in ("converged", "callback"):
        warnings.warn(
            f"minimize did not converge. {result.message}", ConvergenceWarning, stacklevel=2
        )
    if changes or not all(limits.values()):
        return result
    shapes, options = {p.label: p.shape for p in trained}, stack.layers[-1].rule.options
    estimate = partial(_uncertainty, whole, shapes, end, options.get("residuals"))
    return result.with_uncertainty(estimate, len(end.x))


def _uncertainty(
    whole: SharedProblem, shapes: dict[str, Shape], end: Point, residuals: Tensor | None
) -> Uncertainty:
    """It leaves the parameters as they are now, which need not be where the run ended."""
    now = whole.current()
    try:
        point = end
        if end.jacobian is None:
            point = (whole if residuals is None else SumOfSquares(whole, "It", residuals, 2**27))(
                end.x
            )
        if not abs(point.loss - end.loss) <= whole.eps**0.5 * abs(end.loss):
            raise ValueError(
                "The loss has changed since the run, so its errors are lost. Run it again."
            )
        if point.residuals is None or point.jacobian is None:
            return from_hessian(whole, shapes, point)
        squares, count = point.residuals @ point.residuals, point.residuals.size
        return from_jacobian(whole, shapes, end.x, point.jacobian, squares, count)
    finally:
        whole.show(now)


def _fixed_bounds(layer: Layer) -> Bounds | None:
    """None for another kind of constraint, or for bounds that may move."""
    if not layer.definition.bounds:
        return None
    limits = layer.definition.limits(layer.options)
    limits = [float(x.get_value()) if isinstance(x, SharedVariable) else x for x in limits]
    return Bounds(layer.chosen, *limits) if all(map(_is_number, limits)) else None


def _runs_on_arrays(stack: Stack) -> bool:
    """Whether it is a solver with constant options, inside nothing but bounds."""
    *wrappers, base = (x.rule for x in stack.layers)
    if not solver_of(stack.layers[-1].definition):
        return False
    numbers = [x for name, x in base.options.items() if base.definition.kinds[name].numeric]
    return all(x.definition.bounds for x in wrappers) and all(map(_is_number, numbers))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | tuple)


def _compiled_points(
    step: Compiled, whole: SharedProblem, problem: Problem, here: Point, held: np.ndarray
) -> Iterator[Point]:
    """A call gives the loss where it steps from, so the parameters run one step ahead."""
    x = here.x
    for calls in count():
        problem.show(x)
        loss, *grads = step()
        problem.evaluations += 1
        point, x = Point(x, float(loss), flat(grads)), np.where(held, x, whole.current())
        if calls or not point.is_finite:
            yield point
