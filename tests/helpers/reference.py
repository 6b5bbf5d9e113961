"""The rules' formulas in plain NumPy, sharing no code with optrules.

Each function returns `step(params, grads, loss, scale)`, which keeps its own state. Tensors come
in dicts by name, `scale` multiplies the learning rate, and the result has a `Move` for each name.
"""

import inspect
from collections import defaultdict
from typing import NamedTuple

import numpy as np


class Move(NamedTuple):
    delta: np.ndarray
    stepped: bool
    rate: float


def per_tensor(formula):
    def build(**options):
        states, clock = defaultdict(lambda: defaultdict(float)), [0]
        default = inspect.signature(formula).parameters["learning_rate"].default

        def step(params, grads, loss, scale):
            now = {k: v(clock[0]) if callable(v) else v for k, v in options.items()}
            rate = now["learning_rate"] = scale * now.get("learning_rate", default)
            clock[0] += 1
            for name, p in params.items():
                states[name].update(theta=p, f=loss)
            return {
                name: Move(formula(g, states[name], clock[0], **now), True, rate)
                for name, g in grads.items()
            }

        return step

    build.formula = formula
    return build


def trajectory(step, params, gradients, losses=None, names="abcdefghijklmnopqrstuvwxyz"):
    params = {name: np.array(p, "float64") for name, p in zip(names, params, strict=False)}
    for i, grads in enumerate(gradients):
        grads = {name: np.array(g, "float64") for name, g in zip(params, grads, strict=True)}
        with np.errstate(all="ignore"):
            moves = step(params, grads, losses and losses[i], 1)
        params = {name: p + moves[name].delta for name, p in params.items()}
    return list(params.values())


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


def graves_rmsprop(**options):
    return rmsprop(
        **dict(learning_rate=1e-4, rho=0.95, epsilon=1e-4, centered=True, momentum=0.9) | options
    )


@per_tensor
def adagrad(g, s, t, learning_rate=0.01, epsilon=1e-6, epsilon_in_root=True):
    s["S"] = s["S"] + g * g
    return (
        -learning_rate
        * g
        / (np.sqrt(s["S"] + epsilon) if epsilon_in_root else np.sqrt(s["S"]) + epsilon)
    )


@per_tensor
def adamw(g, s, t, learning_rate=1e-3, weight_decay=0.01, **options):
    return (
        adam.formula(g, s, t, learning_rate, **options) - learning_rate * weight_decay * s["theta"]
    )


@per_tensor
def adamax(g, s, t, learning_rate=2e-3, beta1=0.9, beta2=0.999, epsilon=1e-8):
    s["m"] = beta1 * s["m"] + (1 - beta1) * g
    s["u"] = np.maximum(beta2 * s["u"], abs(g) + epsilon)
    return -learning_rate * s["m"] / (1 - beta1**t) / s["u"]


@per_tensor
def nadam(g, s, t, learning_rate=2e-3, beta1=0.9, beta2=0.999, epsilon=1e-8, momentum_decay=0.004):
    mu = [beta1 * (1 - 0.5 * 0.96 ** (i * momentum_decay)) for i in range(1, t + 2)]
    s["m"] = beta1 * s["m"] + (1 - beta1) * g
    s["v"] = beta2 * s["v"] + (1 - beta2) * g * g
    ahead = (1 - mu[-2]) * g / (1 - np.prod(mu[:-1])) + mu[-1] * s["m"] / (1 - np.prod(mu))
    return -learning_rate * ahead / (np.sqrt(s["v"] / (1 - beta2**t)) + epsilon)


@per_tensor
def eve(g, s, t, learning_rate=1e-3, beta3=0.999, limit=10, min_loss=0, **options):
    r = abs(s["f"] - s["before"]) / (abs(min(s["f"], s["before"]) - min_loss) + 1e-30)
    s["d"] = 1 if t == 1 else beta3 * s["d"] + (1 - beta3) * np.clip(r, 1 / limit, limit)
    s["before"] = s["f"]
    return adam.formula(g, s, t, learning_rate / s["d"], **options)


@per_tensor
def adamdelta(g, s, t, learning_rate=1, rho=0.9, delta=1e-6, **options):
    return adadelta.formula(adam.formula(g, s, t, -1, **options), s, t, learning_rate, rho, delta)


@per_tensor
def smorms3(g, s, t, learning_rate=1e-3, epsilon=1e-16):
    r = 1 / (s.setdefault("M", 1) + 1)
    s["m"], s["q"] = (1 - r) * s["m"] + r * g, (1 - r) * s["q"] + r * g * g
    x = s["m"] ** 2 / (s["q"] + epsilon)
    s["M"] = 1 + s["M"] * (1 - x)
    return -g * np.minimum(learning_rate, x) / (np.sqrt(s["q"]) + epsilon)


@per_tensor
def adagrad_window(g, s, t, learning_rate=1e-3, epsilon=0.1, n_win=10, include_current=True):
    s.setdefault("seen", []).append(g * g)
    seen = s["seen"] if include_current or t == 1 else s["seen"][:-1]
    return -learning_rate * g / np.sqrt(sum(seen[-n_win:]) + epsilon)


@per_tensor
def adagain(g, s, t, learning_rate=0.01, beta1=0.9, beta2=0.99, gain_rate=0.02, limit=10):
    v = np.where(s["v"] > 0, s["v"], g * g)
    u = np.clip(np.nan_to_num(g / np.sqrt(v)), -limit, limit)
    w = max(1 - beta2, 1 / t)
    s["v"] = np.where((u != 0) & (abs(u) < 1e-6), v / 4, (1 - w) * v + w * u * u * v)
    s["log gain"] = s["log gain"] + gain_rate * np.clip(u * s["m"], -1, 1)
    s["m"] = beta1 * s["m"] + (1 - beta1) * u
    return -learning_rate * np.exp(s["log gain"]) * s["m"]


def rms(x):
    return np.sqrt(np.mean(x * x)) if x.size else 0


@per_tensor
def lion(g, s, t, learning_rate=1e-4, beta1=0.9, beta2=0.99, weight_decay=1e-3):
    m, s["m"] = s["m"], beta2 * s["m"] + (1 - beta2) * g
    return -learning_rate * (np.sign(beta1 * m + (1 - beta1) * g) + weight_decay * s["theta"])


@per_tensor
def lamb(g, s, t, learning_rate=1e-3, epsilon=1e-6, weight_decay=0, **options):
    u = adam.formula(g, s, t, -1, epsilon=epsilon, **options) + weight_decay * s["theta"]
    return -learning_rate * u * (rms(s["theta"]) / rms(u) if rms(u) and rms(s["theta"]) else 1)


@per_tensor
def radam(g, s, t, learning_rate=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8, threshold=5):
    step, top = adam.formula(g, s, t, learning_rate, beta1, beta2, epsilon), 2 / (1 - beta2) - 1
    if (rho := top - 2 * t * beta2**t / (1 - beta2**t)) < threshold:
        return -learning_rate * s["m"] / (1 - beta1**t)
    return step * np.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))


@per_tensor
def adabelief(g, s, t, learning_rate=1e-3, beta1=0.9, beta2=0.999):
    s["m"] = beta1 * s["m"] + (1 - beta1) * g
    s["s"] = beta2 * s["s"] + (1 - beta2) * (g - s["m"]) ** 2 + 1e-16
    return -learning_rate * s["m"] / (1 - beta1**t) / (np.sqrt(s["s"] / (1 - beta2**t)) + 1e-16)


@per_tensor
def rprop(g, s, t, learning_rate=0.01):
    turn = np.sign(g * s["g"])
    s["size"] = s.get("size", 1) * np.select([turn > 0, turn < 0], [1.2, 0.5], 1)
    s["g"] = np.where(turn < 0, 0, g)
    return -learning_rate * s["size"] * np.sign(s["g"])


@per_tensor
def adafactor(g, s, t, learning_rate=0.01):
    """For tensors too small to factor."""
    s["v"] = (1 - t**-0.8) * s["v"] + t**-0.8 * (g * g + 1e-30)
    u = g / np.sqrt(s["v"])
    return -learning_rate * max(rms(s["theta"]), 1e-3) * u / max(1, rms(u))


@per_tensor
def muon(g, s, t, learning_rate=0.02):
    """Applies the iteration's polynomial to the singular values."""
    beta = 0.95 if g.ndim == 2 else 0.9
    s["m"], s["v"] = beta * s["m"] + (1 - beta) * g, 0.999 * s["v"] + 0.001 * g * g
    m = beta * s["m"] / (1 - beta ** (t + 1)) + (1 - beta) * g / (1 - beta**t)
    if g.ndim != 2 or not g.size:
        return -learning_rate * m / (np.sqrt(s["v"] / (1 - 0.999**t)) + 1e-8)
    left, x, right = np.linalg.svd(m / (np.linalg.norm(m) + 1e-8), full_matrices=False)
    for _ in range(5):
        x = 3.4445 * x - 4.775 * x**3 + 2.0315 * x**5
    return -learning_rate * np.sqrt(max(1, g.shape[1] / g.shape[0])) * (left * x) @ right


@per_tensor
def soap(g, s, t, learning_rate=3e-3, beta1=0.95, beta2=0.95, every=10, max_size=2048):
    decay = learning_rate * 0.01 * s["theta"]
    turns = [1 < n <= max_size for n in g.shape] if g.ndim == 2 and g.size else []
    if not any(turns):
        return adam.formula(g, s, t, learning_rate, beta1, beta2) - decay
    left, right = bases = s.setdefault("Q", [np.eye(n) for n in g.shape])
    if t <= 2:
        s["m"] = s["v"] = 0
    count = max(t - 1, 1)
    s["m"] = beta1 * s["m"] + (1 - beta1) * g
    s["v"] = beta2 * s["v"] + (1 - beta2) * (left.T @ g @ right) ** 2
    n = left.T @ s["m"] @ right / (1 - beta1**count) / (np.sqrt(s["v"] / (1 - beta2**count)) + 1e-8)
    n = np.clip(n, -1, 1)  # For equal betas.
    for i, outer in enumerate([g @ g.T, g.T @ g]):
        s[i] = beta2 * s[i] + (1 - beta2) * outer
        if turns[i] and (t == 1 or t % every == 0):
            old = bases[i]
            bases[i] = np.linalg.svd(s[i])[0] if t == 1 else np.linalg.qr(s[i] @ old)[0]
            s["v"] = np.einsum(["ij,ik->jk", "ij,ki->kj"][i], (old.T @ bases[i]) ** 2, s["v"])
    return -learning_rate * left @ n @ right.T - decay


@per_tensor
def schedule_free_adamw(g, s, t, learning_rate=0.0025, beta1=0.9):
    """For parameters that nothing else moves."""
    z, x = s.get("z", s["theta"]), s.get("x", s["theta"])
    s["z"] = z + adam.formula(g, s, t, learning_rate, beta1=0)
    s["x"] = x + (s["z"] - x) / t
    return beta1 * s["x"] + (1 - beta1) * s["z"] - s["theta"]


def prodigy():
    s = defaultdict(float, d=1e-6)

    def step(params, grads, loss, scale):
        p, g = (np.concatenate([np.ravel(x) for x in each.values()]) for each in (params, grads))
        t, d = (s.update(t=s["t"] + 1) or s["t"]), s["d"]
        rate = scale * d * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        s["m"], s["v"] = 0.9 * s["m"] + 0.1 * d * g, 0.999 * s["v"] + 0.001 * d * d * g * g
        s["r"] = 0.999**0.5 * s["r"] + rate * d * g @ (s.setdefault("start", p) - p)
        s["s"] = 0.999**0.5 * s["s"] + rate * d * g
        s["d"] = max(d, s["r"] / abs(s["s"]).sum())
        delta = iter(-rate * s["m"] / (np.sqrt(s["v"]) + s["d"] * 1e-8))
        return {
            name: Move(np.fromiter(delta, float, x.size).reshape(x.shape), True, scale)
            for name, x in params.items()
        }

    return step


@per_tensor
def ademamix(g, s, t, learning_rate=1e-3):
    s["m"], s["v"] = 0.9 * s["m"] + 0.1 * g, 0.999 * s["v"] + 0.001 * g * g
    s["slow"] += 1e-4 * (g - s["slow"])
    top = s["m"] / (1 - 0.9**t) + 5 * s["slow"]
    return -learning_rate * top / (np.sqrt(s["v"] / (1 - 0.999**t)) + 1e-8)


@per_tensor
def lars(g, s, t, learning_rate=1):
    weights, length = (np.sqrt(np.sum(x * x)) for x in (s["theta"], g))
    ratio = 1e-3 * weights / length if weights and length else 1
    return heavy_ball(-learning_rate * ratio * g, s, 0.9, False)
