"""Eve."""

import pytensor.tensor as pt

from optrules.adam import adam
from optrules.toolkit import (
    AtLeastOne,
    Fraction,
    Metric,
    NonNegative,
    Number,
    State,
    Tensor,
    is_finite,
    rule,
)


@rule
def eve(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    loss: Tensor,
    learning_rate: NonNegative = 1e-3,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    beta3: Fraction = 0.999,
    epsilon: NonNegative = 1e-8,
    limit: AtLeastOne = 10,
    min_loss: Number = 0,
) -> Tensor:
    """Adam, slowed while the loss f changes fast (Hayashi, Koushik and Neubig, 2018).

        r = |f − f_prev| / (|min(f, f_prev) − min_loss| + 1e-30), clipped to [1/limit, limit]
        d = 1 at t = 1, and then d ← β3·d + (1 − β3)·r
        Δ = adam's step at lr / d

    There is one d for the whole model. A loss that is not finite leaves it as it is. `metrics`
    shows it.
    """
    model = state["model"]
    model.declare(d=Metric(1))
    change = abs(loss - model.loss) / (abs(pt.minimum(loss, model.loss) - min_loss) + 1e-30)
    d = beta3 * model.d + (1 - beta3) * pt.clip(change, 1 / limit, limit)
    usable = is_finite(loss)
    model.d = pt.switch(usable & (model.started > 0), d, model.d)
    model.loss = pt.switch(usable, loss, model.loss)
    model.started = pt.switch(usable, 1, model.started)
    rate = learning_rate / model.d
    return adam.formula(
        p, g, state, t, learning_rate=rate, beta1=beta1, beta2=beta2, epsilon=epsilon
    )
