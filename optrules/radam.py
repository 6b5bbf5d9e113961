"""Rectified Adam."""

from typing import Annotated, Any

import pytensor.tensor as pt

from optrules.core.kinds import Fraction, NonNegative, Numeric
from optrules.core.rules import rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.averages import total_weight

_AboveFour = Annotated[Any, Numeric("a number above 4", lambda x: x > 4)]


@rule
def radam(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NonNegative = 1e-8,
    threshold: _AboveFour = 5,
) -> Tensor:
    """RAdam (Liu et al., 2020): Adam, held back while v rests on few gradients.

    ρ∞ = 2/(1 - beta2) - 1;  ρ = ρ∞ - 2·t·beta2^t / (1 - beta2^t).  While ρ < threshold, Δ = -lr·m̂.
    After that, Δ is Adam's step times √((ρ - 4)(ρ - 2)·ρ∞ / ((ρ∞ - 4)(ρ∞ - 2)·ρ)).
    """
    state.m = beta1 * state.m + (1 - beta1) * g
    state.v = beta2 * state.v + (1 - beta2) * g**2
    weight = total_weight(beta2, t)
    longest = 2 / (1 - beta2) - 1
    length = longest - 2 * t * (1 - weight) / weight

    def steadiness(n: Tensor) -> Tensor:
        n = pt.maximum(n, threshold)
        return (n - 4) * (n - 2) / n

    rectifier = pt.sqrt(steadiness(length) / steadiness(longest))
    adapted = rectifier * state.m / (pt.sqrt(state.v * (1 / weight)) + epsilon)
    return -learning_rate / total_weight(beta1, t) * pt.switch(length < threshold, state.m, adapted)
