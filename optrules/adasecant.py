"""AdaSecant."""

import pytensor.tensor as pt

from optrules.core.kinds import Count, Fraction, Limit, NonNegative
from optrules.core.rules import rule
from optrules.core.state import State
from optrules.graph import Tensor
from optrules.graph.norms import normalized

EPSILON = 1e-7


@rule
def adasecant(
    p: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    *,
    learning_rate: NonNegative = 1,
    decay: Fraction = 0.95,
    damping: NonNegative = 1e-5,
    gamma_clip: Limit = 1.8,
    rate_clip: Limit = 50,
    adagrad: bool = True,
    warmup: Count = 0,
) -> Tensor:
    """AdaSecant (Gulcehre, Moczulski and Bengio, 2014).

    Each tensor's gradient is normalized, blended with its running mean to cut its variance (after
    `warmup` steps), and scaled by a rate that each element estimates from secants. `adagrad` also
    divides by the root of the summed squares, once that exceeds 1.

    The first step has a norm near 0.87 per tensor however small the gradient is, so do not
    fine-tune with it.
    """
    s = state
    s.declare(tau=2.1 * (1 + EPSILON), mean=EPSILON, mean_sq=EPSILON, curvature=EPSILON)
    s.declare(gamma_top=EPSILON, gamma_bottom=EPSILON, change=EPSILON, change_sq=EPSILON)
    s.declare(last_corrected=EPSILON, last_direction=EPSILON)
    weight = 1 / s.tau

    def average(old: Tensor, x: Tensor) -> Tensor:
        return (1 - weight) * old + weight * x

    def is_outlier(x: Tensor, mean: Tensor, mean_sq: Tensor) -> Tensor:
        return abs(x - mean) > 2 * pt.sqrt(pt.maximum(mean_sq - mean**2, 0))

    n = normalized(g, EPSILON)
    step_mean = pt.switch(t > 1, s.step, n)
    step_sq = pt.switch(t > 1, s.step_sq, n**2)

    # Variance reduction.
    s.mean = decay * s.mean + (1 - decay) * n
    s.mean_sq = decay * s.mean_sq + (1 - decay) * n**2
    gamma = pt.minimum(pt.sqrt(s.gamma_top / (s.gamma_bottom + EPSILON)), gamma_clip)
    c = pt.switch(t > warmup, (n + gamma * s.mean) / (1 + gamma), n)

    # The secant estimate of the rate.
    alpha = n - s.last_direction
    s.change = average(s.change, alpha)
    s.change_sq = average(s.change_sq, alpha**2)
    inverse = 1 / (s.change_sq + damping)
    rate = learning_rate * (pt.sqrt((step_sq + damping) * inverse) - s.curvature * inverse)
    step = -pt.clip(rate, -rate_clip, rate_clip) * c
    if adagrad:
        s.sum_sq = s.sum_sq + c**2
        step = step / pt.maximum(1, pt.sqrt(s.sum_sq))

    # Memory grows while the steps are noisy, and restarts at an outlier.
    outlier = is_outlier(n, s.mean, s.mean_sq) | is_outlier(alpha, s.change, s.change_sq)
    grown = (1 - step_mean**2 / (step_sq + EPSILON)) * s.tau + (1 + EPSILON)
    s.tau = pt.clip(pt.switch(outlier, 2.2, grown), 1.5, 1e8)

    h = s.last_corrected
    s.gamma_top = average(s.gamma_top, ((n - h) * (h - s.mean)) ** 2)
    s.gamma_bottom = average(s.gamma_bottom, ((s.mean - n) * (h - s.mean)) ** 2)
    s.step_sq = average(step_sq, step**2)
    s.step = average(s.step, step)
    s.curvature = average(s.curvature, step * alpha)
    s.last_corrected, s.last_direction = c, n
    return step
