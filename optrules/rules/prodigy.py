"""Prodigy."""

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Fraction,
    Metric,
    NonNegative,
    Positive,
    State,
    Tensor,
    rule,
    total_weight,
)


@rule(alike=True, joint=True, by_parameter=("learning_rate", "weight_decay"))
def prodigy(
    params: list[Tensor],
    grads: list[Tensor],
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    beta3: Fraction = None,
    epsilon: NonNegative = 1e-8,
    estim_lr0: Positive = 1e-6,
    estim_lr_coef: NonNegative = 1,
    weight_decay: NonNegative = 0,
    safeguard_warmup: bool = False,
) -> list[Tensor]:
    """Prodigy (Mishchenko and Defazio, 2024): AdamW at a rate d that it estimates as it goes.

    It estimates its own rate d for the whole model, from `estim_lr0`. Leave `learning_rate` at 1,
    or let it decay from 1. θ₀ is θ at the first step, and β3 is √β2 unless given.

        η = d·lr·√(1 − β2^t) / (1 − β1^t)
        m ← β1·m + (1 − β1)·d·g      v ← β2·v + (1 − β2)·(d·g)²
        r ← β3·r + d·Σ η·g·(θ₀ − θ)   s ← β3·s + η·d·g, with d for η under safeguard_warmup
        d ← max(d, estim_lr_coef·r / Σ|s|)
        Δ = −η·(m / (√v + d·ε) + weight_decay·θ), with the new d

    d is also kept above the rounding error of θ, so that it leaves a large float32 start. `metrics`
    shows it. Parameter groups share d, and may each have their own rate and weight decay.
    """
    beta3 = pt.sqrt(beta2) if beta3 is None else beta3
    state.declare(d=Metric())
    d = pt.switch(state.d > 0, state.d, estim_lr0)  # A group that was frozen starts at a later t.
    rates, progress, sizes, roundings = [], [], [], []
    factors, decays = (
        x if isinstance(x, list) else [x] * len(params) for x in (learning_rate, weight_decay)
    )
    for p, g, factor in zip(params, grads, factors, strict=True):
        own = state[p]
        correction = pt.sqrt(total_weight(beta2, own.own_t)) / total_weight(beta1, own.own_t)
        rates.append(rate := d * factor * correction)
        # As an array, so that `low_precision` leaves it exact.
        own.declare(start=np.broadcast_to(np.zeros((), p.dtype), own.shape_of_parameter))
        own.start = pt.switch(own.own_t > 1, own.start, p)
        own.m = beta1 * own.m + (1 - beta1) * d * g
        own.v = beta2 * own.v + (1 - beta2) * (d * g) ** 2
        own.s = beta3 * own.s + (d if safeguard_warmup else rate) * d / estim_lr0 * g
        progress.append(rate * (g * (own.start - p)).sum())
        sizes.append(abs(own.s).sum())
        roundings.append(abs(own.s * p).sum() * 2 * float(np.finfo(p.dtype).eps))
    state.r = beta3 * state.r + d / estim_lr0 * pt.stack(progress).sum()
    size = pt.stack(sizes).sum()
    # A step that θ's rounding swallows adds nothing to r, so a smaller d would never grow.
    distance = pt.maximum(estim_lr_coef * state.r, pt.stack(roundings).sum())
    state.d = pt.maximum(d, distance / pt.switch(size > 0, size, 1))
    return [
        -rate * (state[p].m / (pt.sqrt(state[p].v) + state.d * epsilon) + decay * p)
        for p, rate, decay in zip(params, rates, decays, strict=True)
    ]
