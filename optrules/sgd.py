"""Stochastic gradient descent."""

from optrules.core.kinds import Fraction, NonNegative
from optrules.core.rules import rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.momentum import with_momentum


@rule
def sgd(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 0.01,
    momentum: Fraction = 0,
    nesterov: bool = False,
) -> Tensor:
    """Gradient descent, with optional momentum (Polyak, 1964; Sutskever et al., 2013).

    u = -lr·g;  b ← momentum·b + u;  Δ = b, or u + momentum·b with `nesterov`.
    """
    return with_momentum(-learning_rate * g, state, momentum, nesterov)
