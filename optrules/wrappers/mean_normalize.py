"""Mean-normalized gradient descent."""

from typing import Annotated, Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from optrules.toolkit import Fraction, Inner, Kind, State, Tensor, is_finite, require_whole, wrapper

# x, W, b and any mask.
_Layer = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Layers(Kind):
    def clean(self, value: object, where: str) -> tuple[_Layer, ...]:
        if not isinstance(value, list | tuple) or not value:
            raise TypeError(
                f"{where} must be a list of (x, W, b) or (x, W, b, mask), not {value!r}."
            )
        if isinstance(value[0], Variable):
            value = [value]
        layers = tuple(self._layer(each, where) for each in value)
        if len({w for _, w, _, _ in layers}) < len(layers):
            raise ValueError(f"{where} lists a weight matrix twice. Join its inputs into one x.")
        return layers

    def variables(self, value: tuple[_Layer, ...]) -> list[Variable]:
        return [variable for _, w, b, _ in value for variable in (w, b)]

    def _layer(self, layer: object, where: str) -> _Layer:
        if not isinstance(layer, list | tuple) or len(layer) not in (3, 4):
            raise TypeError(f"Each of {where} must be (x, W, b) or (x, W, b, mask), not {layer!r}.")
        x, w, b, mask = (*layer, None)[:4]
        if not isinstance(w, SharedVariable) or not isinstance(b, SharedVariable):
            raise TypeError(f"In {where}, W and b must be shared variables, not {w!r} and {b!r}.")
        x, mask = pt.as_tensor_variable(x), None if mask is None else pt.as_tensor_variable(mask)
        weights, biases = (each.get_value(borrow=True).shape for each in (w, b))
        fits = len(weights) == 2 and biases == weights[1:]
        if not fits or x.type.shape[-1:] not in ((None,), weights[:1]):
            raise ValueError(
                f"In {where}, x·W + b does not fit: x has shape {x.type.shape}, "
                f"{w} has {weights} and {b} has {biases}."
            )
        if mask is not None and mask.ndim != x.ndim - 1:
            raise ValueError(
                f"In {where}, the mask for {w} must have all of x's axes but the last."
            )
        return x, w, b, mask


@wrapper
def mean_normalize(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    layers: Annotated[Any, Layers()],
    decay: Fraction = 0.5,
) -> list[Tensor]:
    """Step each layer x·W + b as if its input had mean zero (Wiesler et al., 2014).

    `layers` lists `(x, W, b)`, or `(x, W, b, mask)` with a weight for each row of x.

        a ← decay·a + (1 − decay)·mean(x), from the first batch's mean
        G_W ← G_W − outer(a, g_b)
        g_b ← g_b − G_Wᵀ·a, with the new G_W

    Several inputs to one bias each use the original g_b. A batch whose mean is not finite, or that
    is all masked, leaves a as it is.
    """
    given = dict(zip(params, grads, strict=True))
    result = dict(given)
    for x, weights, biases, mask in layers:
        w, b = inner.parameter(weights), inner.parameter(biases)
        if (w is None) != (b is None):
            raise ValueError(
                f"mean_normalize must train {weights} and {biases} together, or neither."
            )
        if w is not None and b is not None:
            require_whole(w, b)
            batch = inner.from_model(_mean(x, mask).astype(w.dtype), w.type.shape[:1])
            a = _running_mean(state[w], batch, decay)[:, None]
            result[w] = given[w] - a * given[b]
            result[b] = result[b] - (a * result[w]).sum(axis=0)
    return inner(list(result.values()))


def _mean(x: Tensor, mask: Tensor | None) -> Tensor:
    rows = tuple(range(x.ndim - 1))
    if mask is None:
        return x.mean(axis=rows) if rows else x
    weights = mask.astype("float64")[..., None]
    return pt.switch(weights > 0, x * weights, 0).sum(axis=rows) / weights.sum()


def _running_mean(state: State, batch: Tensor, decay: Tensor) -> Tensor:
    """A batch that is empty or not finite is left out."""
    state.declare(mean=np.zeros(batch.type.shape, batch.dtype), started=np.array(False))
    usable, kept = is_finite(batch).all(), pt.switch(state.started, decay, 0)
    state.mean = pt.switch(usable, kept * state.mean + (1 - kept) * batch, state.mean)
    state.started = state.started | usable
    return state.mean
