"""AdaGrad."""

from optrules.core.kinds import NonNegative
from optrules.core.rules import rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.averages import root


@rule
def adagrad(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 0.01,
    epsilon: NonNegative = 1e-6,
    epsilon_in_root: bool = True,
) -> Tensor:
    """AdaGrad (Duchi, Hazan and Singer, 2011).

    S ← S + g²;  Δ = -lr·g / √(S + ε).  Without `epsilon_in_root` it divides by √S + ε.
    """
    state.sum_sq = state.sum_sq + g**2
    return -learning_rate * g / root(state.sum_sq, epsilon, epsilon_in_root)
