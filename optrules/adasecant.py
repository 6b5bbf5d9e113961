"""AdaSecant."""

import pytensor.tensor as pt

from optrules.toolkit import Count, Fraction, Limit, NonNegative, State, Tensor, normalized, rule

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

    It estimates a rate for each element from secants. Here ε = 1e-7, ‖g‖ is the norm of one tensor,
    and avg(old, x) = (1 − 1/τ)·old + x/τ with the τ from before this step. τ starts at 2.1·(1 + ε).
    u, U and S start at 0, and the other slots at ε. At t = 1, n² is read for U everywhere, and n
    for u in the line for τ.

        n = g / (‖g‖ + ε)
        m ← decay·m + (1 − decay)·n          q ← decay·q + (1 − decay)·n²
        γ = min(√N / √(D + ε), gamma_clip)
        c = (n + γ·m) / (1 + γ) if t > warmup, else n
        α = n − p      a ← avg(a, α)         A ← avg(A, α²)
        η = lr·(√(U + damping) / √(A + damping) − C / (A + damping)), clipped to ±rate_clip
        Δ = −η·c; with adagrad, S ← S + c² and Δ is divided by max(1, √S)

        outlier: |n − m| > 2·√max(q − m², 0)  or  |α − a| > 2·√max(A − a², 0)
        τ ← 2.2 at an outlier, else (1 − u²/(U + ε))·τ + 1 + ε; clipped to [1.5, 1e8]
        N ← avg(N, ((n − h)(h − m))²)        D ← avg(D, ((m − n)(h − m))²)
        U ← avg(U, Δ²)      u ← avg(u, Δ)    C ← avg(C, Δ·α)
        h ← c               p ← n

    - Do not fine-tune with it. Its first step has a norm near 0.87 per tensor, however small the
      gradient is.
    - A zero gradient still moves θ by about 4e-7.
    - `rate_clip` is what keeps a constant gradient from overflowing.
    - RETURNN's variant is `decay=0.75, gamma_clip=2.5, adagrad=False`.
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
