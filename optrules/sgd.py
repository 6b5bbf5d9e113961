"""Stochastic gradient descent."""

from optrules.toolkit import Fraction, NonNegative, State, Tensor, descent, rule


@rule(any_shape=True)
def sgd(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 0.01,
    momentum: Fraction = 0,
    nesterov: bool = False,
    as_torch: bool | None = None,
) -> Tensor:
    """Gradient descent, with optional momentum (Polyak, 1964; Sutskever et al., 2013).

        u = −lr·g
        b ← momentum·b + u
        Δ = b, or u + momentum·b with nesterov

    The velocity holds steps, so a change of rate reaches only new contributions. With `as_torch`,
    which is the default in `optrules.torch`, it holds gradients, and the rate scales all of it.
    """
    return descent(g, learning_rate, state, momentum, nesterov, as_torch)
