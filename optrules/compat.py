"""The functions of `pymc.variational.updates`, and Lasagne's `amsgrad`, on optrules' kernels.

They have the same signatures, defaults and numbers. Called without a loss and parameters, each
returns an optrules rule.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from optrules.adadelta import adadelta as _adadelta
from optrules.adam import adam as _adam
from optrules.calling.arguments import read_arguments
from optrules.calling.rules import Rule
from optrules.calling.updates import Updates
from optrules.defining.kinds import NumericValue
from optrules.defining.presets import stands_for_a_rule
from optrules.graph import Tensor
from optrules.graph.norms import slice_axes
from optrules.rmsprop import rmsprop as _rmsprop
from optrules.rules.adagrad import adagrad as _adagrad
from optrules.rules.adagrad import adagrad_window as _adagrad_window
from optrules.rules.adamax import adamax as _adamax
from optrules.sgd import sgd as _sgd
from optrules.stacks.parameters import as_list, labelled, shared_parameters

__all__ = [
    "adadelta",
    "adagrad",
    "adagrad_window",
    "adam",
    "adamax",
    "amsgrad",
    "apply_momentum",
    "apply_nesterov_momentum",
    "get_or_compute_grads",
    "momentum",
    "nesterov_momentum",
    "norm_constraint",
    "rmsprop",
    "sgd",
    "total_norm_constraint",
]

# PyMC takes either form wherever it takes updates.
_GivenUpdates = Mapping[Any, Any] | Iterable[tuple[Variable, Variable]]


def _lasagne_form(build: Callable[..., Rule[...]]) -> Callable[..., Any]:
    """Put `loss_or_grads` and `params` before the options of a function that builds a rule."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    first = [inspect.Parameter(name, kind, default=None) for name in ("loss_or_grads", "params")]
    rest = [x.replace(annotation=x.empty) for x in inspect.signature(build).parameters.values()]

    @functools.wraps(build)
    def call(
        loss_or_grads: object = None, params: object = None, *args: object, **options: object
    ) -> Updates | Rule[...]:
        if (loss_or_grads is None) != (params is None):
            raise ValueError(
                f"Give {build.__name__} both loss_or_grads and params, or neither. "
                "Options alone go by name, as in learning_rate=0.01."
            )
        return build(*args, **options)(loss_or_grads, params if params is None else _shared(params))

    vars(call)["__signature__"] = inspect.Signature(first + rest)
    return stands_for_a_rule(call)


@_lasagne_form
def sgd(learning_rate: NumericValue = 1e-3) -> Rule[...]:
    """`optrules.sgd`."""
    return _sgd(**locals())


@_lasagne_form
def momentum(learning_rate: NumericValue = 1e-3, momentum: NumericValue = 0.9) -> Rule[...]:
    """`optrules.sgd` with momentum."""
    return _sgd(**locals())


@_lasagne_form
def nesterov_momentum(
    learning_rate: NumericValue = 1e-3, momentum: NumericValue = 0.9
) -> Rule[...]:
    """`optrules.sgd` with Nesterov's momentum."""
    return _sgd(**locals(), nesterov=True)


@_lasagne_form
def adagrad(learning_rate: NumericValue = 1.0, epsilon: NumericValue = 1e-6) -> Rule[...]:
    """`optrules.adagrad`."""
    return _adagrad(**locals())


@_lasagne_form
def adagrad_window(
    learning_rate: NumericValue = 1e-3, epsilon: NumericValue = 0.1, n_win: int = 10
) -> Rule[...]:
    """`optrules.adagrad_window`."""
    return _adagrad_window(**locals())


@_lasagne_form
def rmsprop(
    learning_rate: NumericValue = 1.0, rho: NumericValue = 0.9, epsilon: NumericValue = 1e-6
) -> Rule[...]:
    """`optrules.rmsprop`."""
    return _rmsprop(**locals())


@_lasagne_form
def adadelta(
    learning_rate: NumericValue = 1.0, rho: NumericValue = 0.95, epsilon: NumericValue = 1e-6
) -> Rule[...]:
    """`optrules.adadelta`."""
    return _adadelta(**locals())


@_lasagne_form
def adam(
    learning_rate: NumericValue = 1e-3,
    beta1: NumericValue = 0.9,
    beta2: NumericValue = 0.999,
    epsilon: NumericValue = 1e-8,
) -> Rule[...]:
    """`optrules.adam` with `bias_correction="rate"`."""
    return _adam(**locals(), bias_correction="rate")


@_lasagne_form
def amsgrad(
    learning_rate: NumericValue = 1e-3,
    beta1: NumericValue = 0.9,
    beta2: NumericValue = 0.999,
    epsilon: NumericValue = 1e-8,
) -> Rule[...]:
    """`optrules.adam` with `amsgrad=True` and `bias_correction="rate"`."""
    return _adam(**locals(), amsgrad=True, bias_correction="rate")


@_lasagne_form
def adamax(
    learning_rate: NumericValue = 2e-3,
    beta1: NumericValue = 0.9,
    beta2: NumericValue = 0.999,
    epsilon: NumericValue = 1e-8,
) -> Rule[...]:
    """`optrules.adamax` with `epsilon_in_max=False`."""
    return _adamax(**locals(), epsilon_in_max=False)


def apply_momentum(
    updates: _GivenUpdates,
    params: Iterable[Tensor | Variable] | None = None,
    momentum: NumericValue = 0.9,
) -> Updates:
    """A copy of `updates` with momentum on `params`, which are all its float keys unless given."""
    return _with_momentum(updates, params, _sgd(learning_rate=1, momentum=momentum))


def apply_nesterov_momentum(
    updates: _GivenUpdates,
    params: Iterable[Tensor | Variable] | None = None,
    momentum: NumericValue = 0.9,
) -> Updates:
    """`apply_momentum` with Nesterov's momentum."""
    return _with_momentum(updates, params, _sgd(learning_rate=1, momentum=momentum, nesterov=True))


def _with_momentum(
    given: _GivenUpdates, params: Iterable[Tensor | Variable] | None, rule: Rule[...]
) -> Updates:
    updates = OrderedDict(given)
    if params is None:
        params = [x for x in updates if getattr(x, "dtype", None) in ("float32", "float64")]
    if params := list(params):
        updates.update(rule([p - updates[p] for p in params], params))
    return updates


def get_or_compute_grads(loss_or_grads: object, params: object) -> list[Tensor]:
    """The gradients of a loss, or the given gradients once they are checked."""
    parameters = shared_parameters(labelled(_shared(params)))
    return read_arguments(loss_or_grads, parameters, parameters, None).grads


def _shared(params: object) -> object:
    """PyMC raises `ValueError` here, where optrules' own rules raise `TypeError`."""
    params = params if isinstance(params, Mapping) else as_list(params)
    try:
        shared_parameters(labelled(params))
    except TypeError as error:
        raise ValueError(str(error)) from None
    return params


def norm_constraint(
    tensor_var: Tensor,
    max_norm: SupportsFloat,
    norm_axes: Iterable[int] | None = None,
    epsilon: SupportsFloat = 1e-7,
) -> Tensor:
    """Scale each slice by min(norm, max_norm) / (norm + epsilon), the norm being over `norm_axes`.

    They are axis 0 of a matrix, and all but axis 0 of a tensor with 3 to 5 axes, unless given.
    """
    if norm_axes is None and not 2 <= tensor_var.ndim <= 5:
        raise ValueError(f"Give norm_axes for a tensor of dimensionality {tensor_var.ndim}.")
    axes = slice_axes(tensor_var, None if norm_axes is None else tuple(norm_axes))
    norms = pt.sqrt(pt.sqr(tensor_var).sum(axis=axes, keepdims=True))
    return tensor_var * _shrinkage(norms, max_norm, epsilon)


def total_norm_constraint(
    tensor_vars: Iterable[Tensor | Variable],
    max_norm: SupportsFloat,
    epsilon: SupportsFloat = 1e-7,
    return_norm: bool = False,
) -> Any:
    """Scale all the tensors by min(norm, max_norm) / (norm + epsilon), with their joint norm."""
    tensors = list(tensor_vars)
    norm = pt.sqrt(pt.add(*(pt.sqr(x).sum() for x in tensors)))
    factor = _shrinkage(norm, max_norm, epsilon)
    scaled = [x * factor for x in tensors]
    return (scaled, norm) if return_norm else scaled


def _shrinkage(norm: Tensor, max_norm: SupportsFloat, epsilon: SupportsFloat) -> Tensor:
    limit, slack = np.array([max_norm, epsilon], pytensor.config.floatX)
    return pt.clip(norm, 0, limit) / (norm + slack)
