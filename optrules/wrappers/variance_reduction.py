"""AdaSecant's variance reduction, for any rule."""

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Fraction,
    Inner,
    Limit,
    Selector,
    State,
    Tensor,
    is_finite,
    require_whole,
    wrapper,
)


@wrapper(alike=True)
def variance_reduction(
    inner: Inner,
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    decay: Fraction = 0.9,
    gamma_clip: Limit = 1.8,
    *,
    only: Selector = None,
    exclude: Selector = None,
) -> list[Tensor]:
    """Blend each gradient with its running mean m̂ (Gulcehre, Moczulski and Bengio, 2014).

    This is AdaSecant's blend, for any rule. The rule gets c.

        m ← decay·m + (1 − decay)·g, and m̂ is m with its bias corrected
        γ = min(√N / √D, gamma_clip), or 0 where that ratio is not finite
        c = (g + γ·m̂) / (1 + γ)
        N ← decay·N + (1 − decay)·((g − h)(h − m̂))²
        D ← decay·D + (1 − decay)·((g − m̂)(h − m̂))²
        h ← c

    For g ~ N(1, 1), c has mean 1 and a variance near 0.23. An entry that is not finite leaves its
    state as it is. N and D hold fourth powers, so in float32 it stops acting on gradients above
    about 1e9 or below about 1e-10.
    """
    require_whole(*params)

    def corrected(s: State, g: Tensor) -> Tensor:
        def average(old: Tensor, x: Tensor) -> Tensor:
            return pt.switch(is_finite(g), decay * old + (1 - decay) * x, old)

        s.declare(weight=np.array(0.0))
        s.weight = decay * s.weight + (1 - decay)
        share = (1 - decay) / s.weight
        # Held with its bias corrected, so that the first m̂ is exactly g and the first D exactly 0.
        mean = s.mean = pt.switch(is_finite(g), s.mean + share * (g - s.mean), s.mean)
        h = s.last_corrected
        ratio = pt.sqrt(s.gamma_top) / pt.sqrt(s.gamma_bottom)
        gamma = pt.switch(is_finite(ratio), pt.minimum(ratio, gamma_clip), 0)
        c = (g + gamma * mean) / (1 + gamma)
        s.gamma_top = average(s.gamma_top, ((g - h) * (h - mean)) ** 2)
        s.gamma_bottom = average(s.gamma_bottom, ((g - mean) * (h - mean)) ** 2)
        s.last_corrected = pt.switch(is_finite(g), c, h)
        return c

    return inner([corrected(state[p], g) for p, g in zip(params, grads, strict=True)])
