"""Stochastic gradient descent."""

from optrules.toolkit import Fraction, NonNegative, State, Tensor, rule, with_momentum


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

        u = −lr·g
        b ← momentum·b + u
        Δ = b, or u + momentum·b with nesterov

    The velocity holds steps, not gradients, so a change of rate reaches only new contributions.
    """
    return with_momentum(-learning_rate * g, state, momentum, nesterov)
