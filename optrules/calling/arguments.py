"""Reads and checks the loss and the gradients of a call."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import DisconnectedType, grad
from pytensor.graph.basic import Variable
from pytensor.tensor.type import DenseTensorType

from optrules.graph import Tensor
from optrules.interop import pytensor_ml
from optrules.stacks.parameters import Arguments, Parameter

Gradient = TypeVar("Gradient")


def require_both(rule: str, loss_or_grads: object, params: object) -> None:
    if isinstance(loss_or_grads, numbers.Number):
        raise TypeError(
            f"The first argument of {rule} is a loss or gradients, not {loss_or_grads!r}. "
            f"To set the rate, pass learning_rate={loss_or_grads!r}."
        )
    if loss_or_grads is None or params is None:
        missing = "params" if params is None else "loss_or_grads"
        raise TypeError(
            f"{rule} was given no {missing}. Call it with (loss, params), or with neither."
        )


def read_arguments(
    loss_or_grads: object, parameters: list[Parameter], trained: list[Parameter], loss: object
) -> Arguments:
    if isinstance(loss_or_grads, Variable):
        if loss is not None:
            raise TypeError("The loss is given twice. Pass loss= only beside a list of gradients.")
        loss = _scalar_loss(loss_or_grads)
        grads: dict[Parameter, object] = dict(
            zip(trained, _differentiate(loss, trained), strict=True)
        )
    else:
        loss = None if loss is None else _scalar_loss(loss)
        if pytensor_ml.is_chained(loss_or_grads):
            loss_or_grads = pytensor_ml.gradients_in(loss_or_grads, [p.variable for p in trained])
        given = trained if isinstance(loss_or_grads, Mapping) else parameters
        grads = dict(zip(given, _in_order(loss_or_grads, given), strict=True))
    checked = {p: _gradient(grads[p], p) for p in trained}
    # A frozen parameter gets None, which nothing reads.
    in_order: list[Any] = [checked.get(p) for p in parameters]
    return Arguments(parameters, in_order, loss)


def _scalar_loss(loss: object) -> Tensor:
    if not isinstance(loss, Variable):
        raise TypeError(f"loss must be a symbolic scalar, not {loss!r}.")
    if getattr(loss, "ndim", None) != 0:
        raise ValueError(
            f"The loss must be a scalar, but {loss} has type {loss.type}. "
            "Take its mean or sum or, if it is a gradient, put it in a list."
        )
    return loss


def _differentiate(loss: Tensor, parameters: list[Parameter]) -> list[Tensor]:
    variables = [p.variable for p in parameters]
    grads = grad(loss, variables, disconnected_inputs="ignore", return_disconnected="disconnected")
    for g, p in zip(grads, parameters, strict=True):
        if isinstance(g.type, DisconnectedType):
            raise ValueError(
                f"Parameter {p.label} is disconnected from the loss. "
                "Leave it out of params, or use it in the loss."
            )
    return list(grads)


def _in_order(grads: object, parameters: list[Parameter]) -> list[object]:
    if isinstance(grads, Mapping):
        if any(hasattr(getattr(key, "tag", None), "optrules_record") for key in grads):
            raise ValueError(
                "These are the updates of another rule, not gradients. To change its steps, put a "
                "wrapper around it."
            )
        for p in parameters:
            if p.variable not in grads:
                raise ValueError(
                    f"There is no gradient for parameter {p.label}. "
                    "The mapping needs each parameter's variable as a key."
                )
        return [grads[p.variable] for p in parameters]
    if not isinstance(grads, Iterable) or isinstance(grads, str | np.ndarray):
        raise TypeError(
            "loss_or_grads must be a symbolic loss, or a list or mapping of gradients, "
            f"not a {type(grads).__name__}."
        )
    return one_for_each(list(grads), parameters)


def one_for_each(grads: list[Gradient], parameters: list[Parameter]) -> list[Gradient]:
    if len(grads) != len(parameters):
        raise ValueError(
            f"There are {len(grads)} gradients for {len(parameters)} parameters. "
            "Give one for each, in the same order."
        )
    return grads


def _gradient(g: Any, p: Parameter) -> Tensor:
    if isinstance(g, np.ndarray | numbers.Real | list | tuple):
        g = pt.constant(np.asarray(g, p.variable.dtype))
    if not isinstance(getattr(g, "type", None), DenseTensorType) or "complex" in g.dtype:
        found = getattr(g, "type", repr(g))
        raise TypeError(f"The gradient of {p.label} must be a dense real tensor, not {found}.")
    shape = g.get_value(borrow=True).shape if isinstance(g, SharedVariable) else g.type.shape
    if g.ndim != len(p.shape) or any(
        n not in (None, m) for n, m in zip(shape, p.shape, strict=True)
    ):
        raise ValueError(
            f"The gradient of {p.label} has shape {shape}, but the parameter has shape {p.shape}. "
            "They must be equal: gradients are not broadcast."
        )
    return g
