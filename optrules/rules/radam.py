"""Rectified Adam."""

from typing import Annotated, Any

import pytensor.tensor as pt

from optrules.toolkit import Fraction, NonNegative, Numeric, State, Tensor, root, rule, total_weight

_AboveFour = Annotated[Any, Numeric("a number above 4", lambda x: x > 4)]


@rule(any_shape=True)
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
    as_torch: bool | None = None,
) -> Tensor:
    """RAdam (Liu et al., 2020): Adam, held back while v rests on few gradients.

    Its step is:

        R = 2 / (1 − β2) − 1         ρ = R − 2·t·β2^t / (1 − β2^t)
        Δ = −lr·m̂ while ρ < threshold, which must be above 4
        Δ = adam's step × √((ρ − 4)(ρ − 2)·R / ((R − 4)(R − 2)·ρ)) after that

    `as_torch`, which is the default in `optrules.torch`, adds ε to √v before the bias correction.
    """
    state.m = beta1 * state.m + (1 - beta1) * g
    state.v = beta2 * state.v + (1 - beta2) * g * g
    weight = total_weight(beta2, t)
    longest = 2 / (1 - beta2) - 1
    length = longest - 2 * t * (1 - weight) / weight

    def steadiness(n: Tensor) -> Tensor:
        n = pt.maximum(n, threshold)
        return (n - 4) * (n - 2) / n

    rectifier = pt.sqrt(steadiness(length) / steadiness(longest))
    epsilon = epsilon / pt.sqrt(weight) if as_torch else epsilon
    adapted = rectifier * state.m / root(state.v, epsilon, weight=weight)
    return -learning_rate / total_weight(beta1, t) * pt.switch(length < threshold, state.m, adapted)
