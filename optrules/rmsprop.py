"""RMSProp."""

import pytensor.tensor as pt

from optrules.toolkit import Fraction, NonNegative, State, Tensor, descent, root, rule


@rule(any_shape=True)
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
    as_torch: bool | None = None,
) -> Tensor:
    """RMSProp (Tieleman and Hinton, 2012).

        v ← ρ·v + (1 − ρ)·g²
        u = −lr·g / √(v + ε), then momentum on u as in sgd

    `centered` also keeps a ← ρ·a + (1 − ρ)·g, and divides by √(max(v − a², 0) + ε).
    `epsilon_in_root=False` adds ε after the root. `as_torch` is as in `sgd`.
    """
    v = state.v = rho * state.v + (1 - rho) * g * g
    if centered:
        state.mean = rho * state.mean + (1 - rho) * g
        v = pt.maximum(v - state.mean**2, 0)  # Rounding can leave the difference negative.
    direction = g / root(v, epsilon, epsilon_in_root)
    return descent(direction, learning_rate, state, momentum, nesterov, as_torch)


@rule(extends=rmsprop)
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
    **options: object,
) -> Tensor:
    """`rmsprop` with the settings of Graves (2013): centered, and with momentum."""
    options |= {"rho": rho, "epsilon": epsilon, "centered": centered, "momentum": momentum}
    return rmsprop.formula(p, g, state, t, learning_rate=learning_rate, **options)
