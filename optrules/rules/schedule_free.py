"""Schedule-free AdamW."""

import numpy as np
import pytensor.tensor as pt

from optrules.toolkit import (
    Average,
    Count,
    Fraction,
    NonNegative,
    State,
    Tensor,
    require_whole,
    root,
    rule,
    total_weight,
)


@rule
def schedule_free_adamw(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 0.0025,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    warmup_steps: Count = 0,
    weight_lr_power: NonNegative = 2,
) -> Tensor:
    """Schedule-free AdamW (Defazio et al., 2024). Evaluate the model inside `averaged`.

        z ← z − lr·(g / (√v̂ + ε) + weight_decay·θ), from θ
        x = the mean of all z so far, each weighted by (the highest rate yet)^weight_lr_power
        θ = β1·x + (1 − β1)·z

    The rate rises from 0 over `warmup_steps`. If something else moves θ, x and z move with it.
    Train at θ, and evaluate at x, which `averaged` swaps in.
    """
    require_whole(p)

    def rate_at(k: Tensor) -> Tensor:
        return learning_rate * pt.switch(k < warmup_steps, k / pt.maximum(warmup_steps, 1), 1)

    state.v = beta2 * state.v + (1 - beta2) * g * g
    direction = g / root(state.v, epsilon, weight=total_weight(beta2, t))
    state.declare(weight=np.array(0.0), top_rate=np.array(0.0), average=Average("weight"))
    state.top_rate = pt.maximum(state.top_rate, rate_at(t))
    weight = pt.exp(weight_lr_power * pt.log(pt.maximum(state.top_rate, 1e-30)))
    state.weight = state.weight + weight
    share = weight / pt.switch(state.weight > 0, state.weight, 1)
    # Holding z - x, and not z, lets x and z follow a θ that a constraint or the user has moved.
    gap = state.gap - rate_at(t - 1) * (direction + weight_decay * p)
    moved = share * gap - (1 - beta1) * state.gap
    state.average, state.gap = p + moved, (1 - share) * gap
    return moved + (1 - beta1) * state.gap
