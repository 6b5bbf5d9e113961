"""Wrappers that pull parameters toward zero, or add noise."""

import math
import zlib

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Inner,
    NonNegative,
    Seed,
    Selector,
    State,
    Tensor,
    new_key,
    norm,
    normal,
    require_whole,
    wrapper,
)


@wrapper(alike=True, any_shape=True)
def weight_decay(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    rate: NonNegative,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Decoupled weight decay (Loshchilov and Hutter, 2019).

    With u the rule's step, Δ = u - lr·rate·θ. A call that the rule skips or only accumulates has
    no decay.
    """
    steps = zip(params, inner(grads, follow=True), strict=True)
    return [step - inner.learning_rate_of(p) * rate * p for p, step in steps]


@wrapper(alike=True, any_shape=True, changes_loss=True)
def penalty(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    l1: NonNegative = 0,
    l2: NonNegative = 0,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Add l1·sign(θ) + l2·θ to the gradients, which is that of l1·|θ| + l2·θ²/2."""
    return inner([g + l1 * pt.sign(p) + l2 * p for p, g in zip(params, grads, strict=True)])


@wrapper
def gradient_noise(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    eta: NonNegative = 0.01,
    decay: NonNegative = 0.55,
    seed: Seed = None,
    relative: NonNegative = None,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Add fresh normal noise of variance eta / (1 + t)^decay (Neelakantan et al., 2015).

    With `relative`, its deviation is instead relative·√max(M - g², 0), where M is the mean of g²
    over all the gradients.

    The noise depends only on the seed, the parameter's name and its number of draws so far. JAX
    mode draws other numbers than Numba and C modes, and PyTorch mode has none.
    """
    state.declare(key=new_key(seed))
    if relative is None:
        deviations = [pt.sqrt(eta / (1 + state[p].own_t) ** decay) for p in params]
    else:
        require_whole(*params)
        count = max(1, sum(math.prod(g.type.shape) for g in grads))
        mean_sq = norm(*grads).value ** 2 / count
        deviations = [relative * pt.sqrt(pt.maximum(mean_sq - g**2, 0)) for g in grads]
    noise = []
    for p in params:
        state[p].declare(draws=np.array(0, "int64"))
        noise.append(normal(state.key, state[p].draws, zlib.crc32(str(p.name).encode()), p))
        state[p].draws = state[p].draws + 1
    return inner([g + size * x for g, size, x in zip(grads, deviations, noise, strict=True)])
