"""The user's loss and gradients as functions, for methods that evaluate them at other points."""

import math
from collections.abc import Sequence
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedGrad, ZeroGrad, grad
from pytensor.graph.traversal import ancestors
from pytensor.tensor.shape import Shape as ShapeOp

from optrules.defining.definition import Supplied
from optrules.graph import Scalar, Shape, Tensor
from optrules.graph.checks import checked
from optrules.graph.jacobians import jacobian, too_large
from optrules.graph.precision import settle
from optrules.graph.repeating import repeated, substituted
from optrules.graph.tracing_flags import tracing_flags
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import Layer

if TYPE_CHECKING:
    from optrules.tracing.tracer import Tracer


class Bounds(NamedTuple):
    params: list[Parameter]
    low: Scalar
    high: Scalar


def bound_vectors(
    xp: ModuleType, params: list[Parameter], all_bounds: Sequence[Bounds]
) -> tuple[Any, Any]:
    """The tightest of the bounds, for each entry of the parameters' vector."""
    sizes = [math.prod(p.shape) for p in params]
    low, high = np.full(sum(sizes), -np.inf), np.full(sum(sizes), np.inf)
    for chosen, *limits in all_bounds:
        spread = [_by_entry(x, params, chosen) if isinstance(x, tuple) else x for x in limits]
        for dtype in {p.variable.dtype for p in chosen}:
            inside = np.repeat([p in chosen and p.variable.dtype == dtype for p in params], sizes)
            # As the parameters hold them, or else one at its bound would seem to be beside it.
            least, most = ((xp.zeros(()) + x).astype(dtype) for x in spread)
            low = xp.where(inside, xp.maximum(low, least), low)
            high = xp.where(inside, xp.minimum(high, most), high)
    return low, high


def _by_entry(
    array: tuple[object, ...], params: list[Parameter], chosen: list[Parameter]
) -> np.ndarray:
    try:
        parts = [np.broadcast_to(np.array(array if p in chosen else 0), p.shape) for p in params]
    except ValueError:
        raise ValueError(
            f"Bounds of shape {np.array(array).shape} do not fit all of "
            f"{', '.join(p.label for p in chosen)}. Choose their parameters with only=."
        ) from None
    return np.concatenate([x.ravel() for x in parts], dtype="float64")


class Objective(Supplied):
    """The loss and its gradients at other points. Ask for it with `*, objective: Objective`.

    It varies the parameters that the rule or wrapper acts on, on the same inputs and draws.
    Lists have an entry for each of them. A vector joins them all, in float64.

    Work on vectors stays outside the kernels. `given`, `scalar` and `steps_to` bring its results
    back into the step.

    A `solver` must keep to what `minimize` also has for NumPy arrays: the attributes below, `loss`,
    `gradient`, `bounds`, `loss_and_gradient_at`, `residuals_at` and `linearized`. If it calls the
    last, its options for that must be named `residuals` and `max_entries`.

    Attributes:
        xp: `pytensor.tensor`, or NumPy.
        linalg: `pytensor.tensor.linalg`, or `scipy.linalg`.
        repeated: `toolkit.repeated`, or a plain loop that does the same.
    """

    xp: ModuleType = pt
    linalg: ModuleType = pt.linalg
    repeated = staticmethod(repeated)

    def __init__(self, trace: "Tracer", layer: Layer, bounds: Sequence[Bounds] = ()) -> None:
        self._bounds = bounds
        self._trace, self._name, self._params = trace, layer.definition.name, layer.chosen
        self._variables = [p.variable for p in self._params]

    @cached_property
    def loss(self) -> Tensor:
        """The loss at the current parameters, as the user gave it."""
        loss = self._trace.arguments.loss
        if loss is None or not self._varies(loss):
            raise ValueError(
                f"{self._name} tries the loss at other parameter values, so it cannot work from "
                "gradients alone. Give it the loss, as an expression of the parameters."
            )
        return loss

    @cached_property
    def grads(self) -> list[Tensor]:
        """The gradients at the current parameters, before any wrapper has changed them."""
        arguments = self._trace.arguments
        if self._varies(*(given := [arguments.grads[p.position] for p in self._params])):
            return given
        if arguments.loss is None or not self._varies(arguments.loss):
            raise ValueError(
                f"{self._name} takes the gradient at other parameter values, so it cannot work "
                "from bare gradient inputs. Give it the loss, or gradients that are expressions "
                "of the parameters."
            )
        return self.differentiate(arguments.loss)

    @cached_property
    def gradient(self) -> Tensor:
        """`grads`, as a vector."""
        return self.vector(self.grads, settled=True)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor] | None:
        """The least and the greatest vector that the wrappers outside allow, if any has bounds."""
        return bound_vectors(pt, self._params, self._bounds) if self._bounds else None

    def loss_and_gradient_at(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the gradient's vector at a vector, in float64."""
        loss, *grads = self.at(point, self.loss, *self.grads)
        return loss.astype("float64"), self.vector(grads, settled=True)

    def residuals_at(self, point: Tensor, residuals: Tensor) -> Tensor:
        """A tensor of the user's graph at a vector, flat and in float64."""
        return self.at(point, residuals)[0].astype("float64").ravel()

    def linearized(self, residuals: Tensor, most_entries: int) -> tuple[Tensor, Tensor]:
        """The flat residuals and their Jacobian, which is refused if it would be too large."""
        if not self._varies(residuals):
            raise ValueError(f"{self._name}'s residuals do not depend on the parameters.")
        flat, count = residuals.astype("float64").ravel(), int(self._ends[-1])
        message = too_large(self._name, count, most_entries)
        if count**2 > most_entries:
            raise MemoryError(message)
        eye = checked(
            pt.eye(count, dtype="float64"), flat.size * count <= most_entries, MemoryError, message
        )
        eye = self._if_sum_of_squares(residuals, eye)
        with tracing_flags(on=False):
            return flat, jacobian(flat, self._variables, self.parts, eye)

    def differentiate(self, scalar: Tensor, disconnected: str = "ignore") -> list[Tensor]:
        """The gradients of another scalar of the user's graph."""
        with tracing_flags(on=False):
            return grad(scalar, self._variables, disconnected_inputs=disconnected)

    def grads_at(self, points: Sequence[Tensor]) -> list[Tensor]:
        """The gradients at other values of the parameters, ready for `inner`."""
        pairs = zip(self._variables, points, strict=True)
        return self.given(substituted(self.grads, {x: settle(p).astype(x.dtype) for x, p in pairs}))

    def at(self, point: Tensor, *values: Tensor) -> list[Tensor]:
        """Values of the user's graph at a vector. What is under `disconnected_grad` stays."""
        pairs = dict(zip(self._variables, self.parts(point), strict=True))
        return substituted(values, pairs, held=(DisconnectedGrad, ZeroGrad))

    def vector(self, tensors: Sequence[Tensor], settled: bool = False) -> Tensor:
        """Join a tensor for each parameter. Pass `settled` for tensors of the user's graph."""
        parts = [(x if settled else settle(x)).astype("float64").ravel() for x in tensors]
        return pt.specify_shape(pt.concatenate(parts), int(self._ends[-1]))

    def parts(self, vector: Tensor) -> list[Tensor]:
        """Cut a vector into a tensor for each parameter."""
        return [
            vector[end - math.prod(p.shape) : end].reshape(p.shape).astype(p.variable.dtype)
            for p, end in zip(self._params, self._ends.tolist(), strict=True)
        ]

    def given(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Hand a tensor for each parameter to the step."""
        pairs = zip(tensors, self._params, strict=True)
        return [self._trace.given(x.astype(p.variable.dtype), p.shape) for x, p in pairs]

    def scalar(self, value: Tensor) -> Tensor:
        """Hand a scalar to the step."""
        return self._trace.given(pt.as_tensor(value), ())

    def tensor(self, value: Tensor, shape: Shape) -> Tensor:
        """Hand any other tensor to the step."""
        return self._trace.given(value, shape)

    def steps_to(self, point: Tensor, params: Sequence[Tensor], moved: Tensor) -> list[Tensor]:
        """Steps that land on the very point that was tried, or that are zero unless `moved`."""
        ends, moved = self.given(self.parts(point)), self.scalar(moved)
        pairs = zip(ends, params, strict=True)
        return [pt.switch(moved, end - p, pt.zeros_like(p)) for end, p in pairs]

    def _if_sum_of_squares(self, residuals: Tensor, value: Tensor) -> Tensor:
        """`value`, which raises if the loss is built on the residuals in any other way."""
        message = (
            f"{self._name} minimizes the sum of the squared residuals, but the loss has weights or "
            "another term. Put those in the residuals, or use lbfgs."
        )
        graph = list(ancestors([self.loss]))
        if residuals not in graph:
            return value
        shapes = [x for x in graph if x.owner and isinstance(x.owner.op, ShapeOp)]
        if not set(self._variables).isdisjoint(ancestors([self.loss], [residuals, *shapes])):
            raise ValueError(message)
        rising = pt.arange(residuals.size, dtype=residuals.dtype) / residuals.size
        probes = (
            x.reshape(residuals.shape).astype(residuals.dtype) for x in (rising, 2 * rising[::-1])
        )
        first, second = (substituted([self.loss], {residuals: x})[0] for x in probes)
        return checked(value, ~(abs(4 * first - second) > 1e-3 * abs(second)), ValueError, message)

    def _varies(self, *values: Tensor) -> bool:
        return not set(self._variables).isdisjoint(ancestors(values))

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum([math.prod(p.shape) for p in self._params])
