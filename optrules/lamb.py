"""LAMB."""

from optrules.adam import adam
from optrules.core.kinds import Fraction, NonNegative
from optrules.core.rules import formula, rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.norms import norm, scale_to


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

    u = m̂ / (√v̂ + ε) + weight_decay·θ;  Δ = -lr·u·‖θ‖/‖u‖, or -lr·u if either norm is 0.
    """
    state._needs_whole()
    u = formula(adam)(p, g, state, t, learning_rate=-1, beta1=beta1, beta2=beta2, epsilon=epsilon)
    u = u + weight_decay * p
    weights, length = norm(p), norm(u)
    (u,) = scale_to([u], length, weights.value, (weights.root > 0) & (length.root > 0))
    return -learning_rate * u
