"""The formulas in plain NumPy, sharing no code with optrules.

Each function returns `step(params, grads) -> steps`, which keeps its own state.
"""

from collections import defaultdict

import numpy as np


def per_tensor(formula):
    def build(**options):
        states, clock = defaultdict(lambda: defaultdict(float)), [0]

        def step(params, grads):
            now = {k: v(clock[0]) if callable(v) else v for k, v in options.items()}
            clock[0] += 1
            return [formula(g, states[i], clock[0], **now) for i, g in enumerate(grads)]

        return step

    return build


def heavy_ball(u, s, mu, nesterov):
    s["b"] = mu * s["b"] + u
    return u + mu * s["b"] if nesterov else s["b"]


@per_tensor
def sgd(g, s, t, learning_rate=0.01, momentum=0, nesterov=False):
    return heavy_ball(-learning_rate * g, s, momentum, nesterov)


@per_tensor
def adam(
    g, s, t, learning_rate=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8,
    amsgrad=False, epsilon_in_root=False, bias_correction="moments",
):  # fmt: skip
    s["m"] = beta1 * s["m"] + (1 - beta1) * g
    s["v"] = beta2 * s["v"] + (1 - beta2) * g * g
    s["top"] = np.maximum(s["top"], s["v"])
    m, v = s["m"], s["top" if amsgrad else "v"]
    if bias_correction == "moments":
        m, v = m / (1 - beta1**t), v / (1 - beta2**t)
    if bias_correction == "rate":
        learning_rate *= np.sqrt(1 - beta2**t) / (1 - beta1**t)
    return -learning_rate * m / (np.sqrt(v + epsilon) if epsilon_in_root else np.sqrt(v) + epsilon)


@per_tensor
def rmsprop(
    g, s, t, learning_rate=1e-3, rho=0.9, epsilon=1e-6,
    centered=False, momentum=0, nesterov=False, epsilon_in_root=True,
):  # fmt: skip
    s["v"] = rho * s["v"] + (1 - rho) * g * g
    s["a"] = rho * s["a"] + (1 - rho) * g
    v = np.maximum(s["v"] - s["a"] ** 2, 0) if centered else s["v"]
    u = -learning_rate * g / (np.sqrt(v + epsilon) if epsilon_in_root else np.sqrt(v) + epsilon)
    return heavy_ball(u, s, momentum, nesterov)


@per_tensor
def adadelta(g, s, t, learning_rate=1, rho=0.95, epsilon=1e-6):
    s["G"] = rho * s["G"] + (1 - rho) * g * g
    x = -g * np.sqrt(s["U"] + epsilon) / np.sqrt(s["G"] + epsilon)
    s["U"] = rho * s["U"] + (1 - rho) * x * x
    return learning_rate * x


@per_tensor
def adasecant(
    g, s, t, learning_rate=1, decay=0.95, damping=1e-5,
    gamma_clip=1.8, rate_clip=50, adagrad=True, warmup=0,
):  # fmt: skip
    eps = 1e-7
    if t == 1:
        s.update(dict.fromkeys("mqNDhpaAC", eps), tau=2.1 * (1 + eps))
    tau, h = s["tau"], s["h"]

    def avg(old, x):
        return (1 - 1 / tau) * old + x / tau

    n = g / (np.sqrt(np.sum(g * g)) + eps)
    U, u = (n * n, n) if t == 1 else (s["U"], s["u"])
    m, q = decay * s["m"] + (1 - decay) * n, decay * s["q"] + (1 - decay) * n * n
    gamma = np.minimum(np.sqrt(s["N"]) / np.sqrt(s["D"] + eps), gamma_clip)
    c = (n + gamma * m) / (1 + gamma) if t > warmup else n
    alpha = n - s["p"]
    a, A = avg(s["a"], alpha), avg(s["A"], alpha**2)
    eta = learning_rate * (np.sqrt(U + damping) / np.sqrt(A + damping) - s["C"] / (A + damping))
    delta = -np.clip(eta, -rate_clip, rate_clip) * c
    if adagrad:
        s["S"] = s["S"] + c * c
        delta = delta / np.maximum(1, np.sqrt(s["S"]))
    outlier = abs(n - m) > 2 * np.sqrt(np.maximum(q - m * m, 0))
    outlier |= abs(alpha - a) > 2 * np.sqrt(np.maximum(A - a * a, 0))
    s.update(
        tau=np.clip(np.where(outlier, 2.2, (1 - u * u / (U + eps)) * tau + 1 + eps), 1.5, 1e8),
        N=avg(s["N"], ((n - h) * (h - m)) ** 2),
        D=avg(s["D"], ((m - n) * (h - m)) ** 2),
        U=avg(U, delta**2),
        u=avg(s["u"], delta),
        C=avg(s["C"], delta * alpha),
    )
    s.update(m=m, q=q, a=a, A=A, h=c, p=n)
    return delta


def joint_norm(grads):
    return np.sqrt(sum(np.sum(np.where(np.isfinite(g), g, 0) ** 2) for g in grads))


def clip(rule, max_norm=1.0):
    def step(params, grads):
        size = joint_norm(grads)
        return rule(params, [g * (max_norm / size if size > max_norm else 1) for g in grads])

    return step


def nan_guard(rule, on_bad="skip", max_norm=None):
    def step(params, grads):
        large = max_norm is not None and (
            joint_norm(grads) > max_norm or any(np.isinf(g).any() for g in grads)
        )
        if not large and all(np.isfinite(g).all() for g in grads):
            return rule(params, grads)
        if on_bad == "zero":
            return rule(params, [np.where(np.isfinite(g) & (not large), g, 0) for g in grads])
        if on_bad == "shrink":
            return rule(params, [0.1 * p for p in params])
        return [0 * p for p in params]

    return step


def momentum(rule, beta=0.9, nesterov=False):
    states = defaultdict(lambda: defaultdict(float))
    return lambda params, grads: [
        heavy_ball(u, states[i], beta, nesterov) for i, u in enumerate(rule(params, grads))
    ]


def max_norm(rule, limit, axis=None):
    def project(p, u):
        if p.ndim < 2:
            return u
        axes = axis if axis is not None else 0 if p.ndim == 2 else tuple(range(1, p.ndim))
        size = np.sqrt(np.sum((p + u) ** 2, axis=axes, keepdims=True))
        return np.where(size > limit, (p + u) * limit / np.maximum(size, limit) - p, u)

    return lambda params, grads: list(map(project, params, rule(params, grads)))


def trajectory(step, params, gradients):
    params = [np.array(p, "float64") for p in params]
    for grads in gradients:
        steps = step(params, [np.array(g, "float64") for g in grads])
        params = [p + u for p, u in zip(params, steps, strict=True)]
    return params
