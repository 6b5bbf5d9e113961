"""LAMB."""

from optrules.adam import adam
from optrules.toolkit import (
    Fraction,
    NonNegative,
    State,
    Tensor,
    norm,
    rule,
    scale_to,
)


@rule
def lamb(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NonNegative = 1e-6,
    weight_decay: NonNegative = 0,
) -> Tensor:
    """LAMB (You et al., 2020): Adam's direction, at a length set by the tensor's own norm.

    Its step is:

        u = m̂ / (√v̂ + ε) + weight_decay·θ, with m̂ and v̂ as in adam
        Δ = −lr·u·‖θ‖ / ‖u‖, or −lr·u if either norm is 0
    """
    u = adam.formula(p, g, state, t, learning_rate=-1, beta1=beta1, beta2=beta2, epsilon=epsilon)
    u = u + weight_decay * p
    weights, length = norm(p), norm(u)
    (u,) = scale_to([u], length, weights.value, (weights.root > 0) & (length.root > 0))
    return -learning_rate * u
