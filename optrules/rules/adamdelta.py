"""AdamDelta."""

from optrules.adadelta import adadelta
from optrules.adam import adam
from optrules.toolkit import Fraction, NonNegative, State, Tensor, rule


@rule
def adamdelta(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NonNegative = 1e-8,
    rho: Fraction = 0.9,
    delta: NonNegative = 1e-6,
) -> Tensor:
    """AdaDelta, fed Adam's direction z = m̂ / (√v̂ + ε) in place of the gradient. It has no paper.

    `rho` and `delta` are AdaDelta's decay and epsilon.
    """
    z = -adam.formula(p, g, state, t, learning_rate=1, beta1=beta1, beta2=beta2, epsilon=epsilon)
    return adadelta.formula(p, z, state, t, learning_rate=learning_rate, rho=rho, epsilon=delta)
