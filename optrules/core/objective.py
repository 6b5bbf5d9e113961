"""The user's loss and gradients as functions, for methods that evaluate them at other points."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedGrad, ZeroGrad, grad
from pytensor.graph.traversal import ancestors

from optrules.core.definition import Supplied
from optrules.core.stack import Layer
from optrules.graph import Tensor
from optrules.graph.precision import settle
from optrules.graph.repeating import substituted
from optrules.graph.tracing_flags import tracing_flags


class Objective(Supplied):
    """The loss and its gradients at other points. Ask for it with `*, objective: Objective`.

    It varies the parameters that the rule or wrapper acts on, on the same inputs and draws.
    Lists have an entry for each of them. A vector joins them all, in float64.

    Work on vectors stays outside the kernels. `given`, `scalar` and `steps_to` bring its results
    back into the step.
    """

    def __init__(self, trace: Any, layer: Layer) -> None:
        self._trace, self._name, self._params = trace, layer.rule._definition.name, layer.chosen
        self._variables = [p.variable for p in self._params]

    @cached_property
    def loss(self) -> Tensor:
        """The loss at the current parameters, as the user gave it."""
        if not self._varies(loss := self._trace.arguments.loss):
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
        if not self._varies(arguments.loss):
            raise ValueError(
                f"{self._name} takes the gradient at other parameter values, so it cannot work "
                "from bare gradient inputs. Give it the loss, or gradients that are expressions "
                "of the parameters."
            )
        return self.differentiate(arguments.loss)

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
        return self._trace.given(value, ())

    def steps_to(self, point: Tensor, params: Sequence[Tensor], moved: Tensor) -> list[Tensor]:
        """Steps that land on the very point that was tried, or that are zero unless `moved`."""
        ends, moved = self.given(self.parts(point)), self.scalar(moved)
        pairs = zip(ends, params, strict=True)
        return [pt.switch(moved, end - p, pt.zeros_like(p)) for end, p in pairs]

    def _varies(self, *values: Tensor) -> bool:
        return not set(self._variables).isdisjoint(ancestors(x for x in values if x is not None))

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum([math.prod(p.shape) for p in self._params])
