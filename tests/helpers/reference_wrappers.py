"""The wrappers in plain NumPy, in the form of reference.py."""

from collections import defaultdict

import numpy as np
from reference import Move, heavy_ball


def new_states():
    return defaultdict(lambda: defaultdict(float))


def on_gradients(formula):
    def build(rule, *args, only=None, **options):
        states = new_states()

        def step(params, grads, loss, scale):
            chosen = [name for name in grads if name in (only or grads)]
            new = {x: formula(params[x], grads[x], states[x], *args, **options) for x in chosen}
            return rule(params, grads | new, loss, scale)

        return step

    return build


def on_steps(formula, follows=False):
    def build(rule, *args, only=None, **options):
        states = new_states()

        def step(params, grads, loss, scale):
            moves = rule(params, grads, loss, scale)
            for name, move in moves.items():
                if name in (only or moves) and (move.stepped or not follows):
                    states[name]["lr"] = move.rate
                    delta = formula(params[name], move.delta, states[name], *args, **options)
                    moves[name] = move._replace(delta=delta)
            return moves

        return step

    return build


def on_steps_taken(formula):
    return on_steps(formula, follows=True)


def on_values(formula):
    return on_steps(lambda p, u, s, *args, **options: formula(p + u, *args, **options) - p)


def still(params):
    return {name: Move(0 * p, False, 0) for name, p in params.items()}


def norm(x, axis=None):
    return np.sqrt(
        np.sum(np.where(np.isfinite(x), x, 0) ** 2, axis=axis, keepdims=axis is not None)
    )


def joint_norm(grads):
    return np.sqrt(sum(norm(g) ** 2 for g in grads.values()))


def shrunk(x, size, limit):
    return x * np.where(size > limit, limit / size, 1)


def unit_axes(p):
    return None if p.ndim < 2 else 0 if p.ndim == 2 else tuple(range(1, p.ndim))


def within(x, limit):
    return np.where(np.isfinite(x), np.clip(x, -limit, limit), x)


def clip(rule, max_norm=1.0):
    def step(params, grads, loss, scale):
        size = joint_norm(grads)
        return rule(params, {x: shrunk(g, size, max_norm) for x, g in grads.items()}, loss, scale)

    return step


def nan_guard(rule, on_bad="skip", max_norm=None):
    def step(params, grads, loss, scale):
        large = max_norm is not None and (
            joint_norm(grads) > max_norm or any(np.isinf(g).any() for g in grads.values())
        )
        if large or not all(np.isfinite(g).all() for g in grads.values()):
            if on_bad == "skip":
                return still(params)
            zeroed = {x: np.where(np.isfinite(g) & (not large), g, 0) for x, g in grads.items()}
            grads = zeroed if on_bad == "zero" else {x: 0.1 * p for x, p in params.items()}
        return rule(params, grads, loss, scale)

    return step


def accumulate(rule, every, average="gradients"):
    seen, losses = [], []

    def mean(name):
        return np.mean([each[name] for each in seen], axis=0)

    def of_gradients(params, grads, loss, scale):
        seen.append(grads), losses.append(loss or 0)
        if len(seen) < every:
            return still(params)
        moves = rule(params, {name: mean(name) for name in grads}, np.mean(losses), scale)
        seen.clear(), losses.clear()
        return moves

    held = defaultdict(list)

    def of_steps(params, grads, loss, scale):
        moves = rule(params, grads, loss, scale)
        for name, move in moves.items():
            if move.stepped:
                held[name].append(move.delta)
                ready = len(held[name]) == every
                delta = np.mean(held.pop(name), axis=0) if ready else 0 * params[name]
                moves[name] = Move(delta, ready, move.rate)
        return moves

    return of_gradients if average == "gradients" else of_steps


def plateau(rule, factor=0.5, patience=10, window=100, threshold=1e-4, min_scale=0):
    state = {"scale": 1, "best": np.inf, "stale": 0, "losses": []}

    def step(params, grads, loss, scale):
        s = state | {"losses": [*state["losses"], loss]}
        if len(s["losses"]) == window:
            mean, s["losses"] = np.mean(s["losses"]), []
            better = s["best"] - mean > threshold * abs(mean)
            s.update({"best": mean, "stale": 0} if better else {"stale": s["stale"] + 1})
            if s["stale"] == patience:
                s.update(scale=max(s["scale"] * factor, min_scale), stale=0)
        moves = rule(params, grads, loss, scale * s["scale"])
        if any(move.stepped for move in moves.values()):
            state.update(s)
        return moves

    return step


def partition(groups, default):
    def step(params, grads, loss, scale):
        moves = {}
        for names, rule in [*groups.items(), (params, default)]:
            own = [x for x in params if x in names and x not in moves]
            moves |= rule({x: params[x] for x in own}, {x: grads[x] for x in own}, loss, scale)
        return moves

    return step


def without(rule, frozen):
    """What `freeze` does to the whole stack, wherever it stands in it."""

    def step(params, grads, loss, scale):
        params_left, grads_left = (
            {x: each[x] for x in each if x != frozen} for each in (params, grads)
        )
        return still(params) | rule(params_left, grads_left, loss, scale)

    return step


clip_each = on_gradients(lambda p, g, s, max_norm, axis=None: shrunk(g, norm(g, axis), max_norm))
clip_value = on_gradients(lambda p, g, s, limit: within(g, limit))
normalize = on_gradients(lambda p, g, s: g / (norm(g) or 1))
penalty = on_gradients(lambda p, g, s, l1=0, l2=0: g + l1 * np.sign(p) + l2 * p)
scale_gradient = on_gradients(lambda p, g, s, factor: factor * g)
clip_update = on_steps(lambda p, u, s, limit: within(u, limit))
scale_update = on_steps(lambda p, u, s, factor: factor * u)
momentum = on_steps(lambda p, u, s, beta=0.9, nesterov=False: heavy_ball(u, s, beta, nesterov))
weight_decay = on_steps_taken(lambda p, u, s, rate: u - s["lr"] * rate * p)
ema = on_steps_taken(lambda p, u, s, decay: u)
box = on_values(lambda x, low, high: np.clip(x, low, high))
non_negative = on_values(lambda x: np.maximum(x, 0))
lower_triangular = on_values(lambda x: np.tril(x) if x.ndim > 1 else x)


@on_gradients
def clip_adaptive(p, g, s, ratio=0.01):
    return shrunk(g, norm(g, unit_axes(p)), ratio * np.maximum(norm(p, unit_axes(p)), 1e-3))


@on_gradients
def variance_reduction(p, g, s, decay=0.9, gamma_clip=1.8):
    s["t"] += 1
    ok, h = np.isfinite(g), s["h"]
    weight = 1 - decay ** s["t"]
    # An entry that was left out keeps its corrected mean.
    m = np.where(ok, decay * s["m"] + (1 - decay) * g, s["mean"] * weight)
    mean = np.where(ok, g, 0) if s["t"] == 1 else m / weight
    ratio = np.sqrt(s["N"]) / np.sqrt(s["D"])
    gamma = np.where(np.isfinite(ratio), np.minimum(ratio, gamma_clip), 0)
    c = (g + gamma * mean) / (1 + gamma)
    for name, x in [("N", (g - h) * (h - mean)), ("D", (g - mean) * (h - mean))]:
        s[name] = np.where(ok, decay * s[name] + (1 - decay) * x**2, s[name])
    s.update(m=m, mean=mean, h=np.where(ok, c, h))
    return c


@on_values
def max_norm(x, limit, axis=None):
    return shrunk(x, norm(x, unit_axes(x) if axis is None else axis), limit) if x.ndim > 1 else x


@on_values
def unit_norm(x, axis=-1):
    return x / np.where(norm(x, axis) > 0, norm(x, axis), 1) if x.ndim else x


@on_values
def simplex(x, axis=-1):
    if not x.ndim or not x.size:
        return x
    high = x.max(axis, keepdims=True)
    low = high - 1
    for _ in range(100):  # Bisection, where optrules sorts.
        middle = (low + high) / 2
        over = np.maximum(x - middle, 0).sum(axis, keepdims=True) > 1
        low, high = np.where(over, middle, low), np.where(over, high, middle)
    return np.maximum(x - high, 0)


@on_steps_taken
def lookahead(p, u, s, every=5, alpha=0.5):
    s["n"] += 1
    if (s["n"] - 1) % every == 0:
        s["slow"] = p
    return u if s["n"] % every else s["slow"] + alpha * (p + u - s["slow"]) - p


@on_steps_taken
def local_average(p, u, s, models, every=None):
    turn = int(s["n"]) % (every or models)
    if turn == 0:
        s["copies"] = [p] * models
    s["n"] += 1
    s["copies"][turn % models] = p + u
    last = turn + 1 == (every or models)
    return (np.mean(s["copies"], axis=0) if last else s["copies"][(turn + 1) % models]) - p


def decorrelate(rule, after=100):
    """Keeps the scatter matrix itself, and factors it anew at each step."""
    states = new_states()

    def basis(s, size):
        root = np.linalg.cholesky(s["C"]) if "C" in s else np.eye(size)
        return np.linalg.inv(root / np.diag(root))

    def learn(s, g):
        s["t"] += 1
        x, s["g"] = (g - 0.9 * s["g"]) * (s["t"] > 1), g
        if s["t"] <= after:
            s["size"] = 0.98 * s["size"] + 0.02 * abs(x)
            return
        scatter, weight = s.get("C", np.diag(s["size"] ** 2)), min(0.1, g.size / 100)
        s["C"] = scatter + weight * np.outer(x, x) / (x @ np.linalg.solve(scatter, x))

    def step(params, grads, loss, scale):
        bases = {x: basis(states[x], g.size) for x, g in grads.items() if g.ndim == 1 < g.size}
        moves = rule(params, grads | {x: w @ grads[x] for x, w in bases.items()}, loss, scale)
        for name, w in bases.items():
            if moves[name].stepped:
                learn(states[name], grads[name])
                moves[name] = moves[name]._replace(delta=w.T @ moves[name].delta)
        return moves

    return step


def swa(rule, **_):
    return rule
