"""SOAP."""

import numpy as np
import pytensor.tensor as pt

from optrules.adam import adamw
from optrules.core.kinds import Fraction, NonNegative, PositiveCount, PositiveInt
from optrules.core.rules import formula, rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.averages import total_weight
from optrules.graph.eigenbasis import Eigenbasis
from optrules.graph.ordinary import product


@rule
def soap(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 3e-3,
    beta1: Fraction = 0.95,
    beta2: Fraction = 0.95,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    every: PositiveCount = 10,
    max_size: PositiveInt = 2048,
) -> Tensor:
    """SOAP (Vyas et al., 2024): AdamW in the eigenvectors of the averages of G·Gᵀ and Gᵀ·G.

    The eigenvectors are found after the first step, which is AdamW's, and refined once in `every`
    steps. An axis longer than `max_size` is not turned. Tensors that are not matrices get AdamW.
    """
    state._needs_whole()
    sizes = dict(zip(("left", "right"), p.type.shape, strict=True)) if p.ndim == 2 else {}
    sides = [side for side, n in sizes.items() if 1 < n <= max_size and 0 not in p.type.shape]
    if not sides:
        options = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "weight_decay": weight_decay}
        return formula(adamw)(p, g, state, t, learning_rate=learning_rate, **options)

    bases = {}
    for side in sides:
        name, eye = f"{side}_basis", np.eye(sizes[side], dtype=p.dtype)
        state.declare(**{side: 0 * eye, name: eye})
        bases[side] = getattr(state, name)
        outer = product(g, g.T) if side == "left" else product(g.T, g)
        setattr(state, side, beta2 * getattr(state, side) + (1 - beta2) * outer)
        due = pt.eq(t, every * (t // every))
        setattr(state, name, Eigenbasis()(t <= 1, due, getattr(state, side), bases[side]))

    def turned(x: Tensor, back: bool = False) -> Tensor:
        left = [bases[s] if back else bases[s].T for s in sides if s == "left"]
        right = [bases[s].T if back else bases[s] for s in sides if s == "right"]
        return product(*left, x, *right)

    # The first gradient is in no eigenbasis, so the moments start again with the second.
    count = pt.maximum(t - 1, 1)
    state.m = pt.switch(t > 2, beta1, 0) * state.m + (1 - beta1) * g
    state.v = pt.switch(t > 2, beta2, 0) * state.v + (1 - beta2) * turned(g) ** 2
    direction = turned(state.m) / (pt.sqrt(state.v * (1 / total_weight(beta2, count))) + epsilon)
    step = turned(direction, back=True) * (1 / total_weight(beta1, count))
    return -learning_rate * (step + weight_decay * p)
