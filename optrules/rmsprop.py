"""RMSProp."""

import pytensor.tensor as pt

from optrules.core.kinds import Fraction, NonNegative
from optrules.core.rules import formula, rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.averages import root
from optrules.momentum import with_momentum


@rule
def rmsprop(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-3,
    rho: Fraction = 0.9,
    epsilon: NonNegative = 1e-6,
    centered: bool = False,
    momentum: Fraction = 0,
    nesterov: bool = False,
    epsilon_in_root: bool = True,
) -> Tensor:
    """RMSProp (Tieleman and Hinton, 2012).

    v ← rho·v + (1 - rho)·g²;  u = -lr·g / √(v + ε);  then momentum on u, as in `sgd`.

    `centered` keeps a ← rho·a + (1 - rho)·g and puts max(v - a², 0) in place of v (Graves, 2013).
    Without `epsilon_in_root` it divides by √v + ε.
    """
    v = state.v = rho * state.v + (1 - rho) * g**2
    if centered:
        state.mean = rho * state.mean + (1 - rho) * g
        v = pt.maximum(v - state.mean**2, 0)  # Rounding can leave the difference negative.
    step = -learning_rate * g / root(v, epsilon, epsilon_in_root)
    return with_momentum(step, state, momentum, nesterov)


@rule
def graves_rmsprop(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1e-4,
    rho: Fraction = 0.95,
    epsilon: NonNegative = 1e-4,
    centered: bool = True,
    momentum: Fraction = 0.9,
    nesterov: bool = False,
    epsilon_in_root: bool = True,
) -> Tensor:
    """`rmsprop` with the settings of Graves (2013): centered, and with momentum."""
    return formula(rmsprop)(
        *(p, g, state, t),
        learning_rate=learning_rate,
        rho=rho,
        epsilon=epsilon,
        centered=centered,
        momentum=momentum,
        nesterov=nesterov,
        epsilon_in_root=epsilon_in_root,
    )
