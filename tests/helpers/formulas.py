"""Rules as users might write them, for testing each back end."""

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from harness import Run
from pytensor.tensor.elemwise import Elemwise

from optrules import rule
from optrules.plan.dataflow import ELEMENTWISE

FUSABLE = {
    "mean": lambda p, g, x, t: -g / pt.sqrt((g**2).mean() + 1e-8),
    "size": lambda p, g, x, t: g / (2 * g).size + g / p.shape[0],
    "rows": lambda p, g, x, t: g - (g * p).mean(axis=1, keepdims=True),
    "dropped axis": lambda p, g, x, t: g * g.sum(axis=0) + pt.max(p, axis=1)[:, None],
    "extremes": lambda p, g, x, t: (g - g.min()) / (1 + abs(p + x).max()),
    "chained norms": lambda p, g, x, t: (
        g * pt.sqrt((p**2).sum()) / pt.sqrt(((g / abs(g).sum() + x) ** 2).sum())
    ),
    "masks": lambda p, g, x, t: g * pt.switch(g * x > 0, 1.2, 0.5) + 0.1 * (p > 0) + (g > 0).sum(),
    "any": lambda p, g, x, t: pt.switch((g > 1).any() & ~(p > 0).all(), g, x),
    "the step": lambda p, g, x, t: pt.switch(pt.eq(t % 2, 0), g / t, x * 0.9**t + t // 2),
    "norm": lambda p, g, x, t: g * pt.linalg.norm(p) / (1 + pt.linalg.norm(g, axis=0)),
    "inner product": lambda p, g, x, t: g * pt.dot(p.ravel(), g.ravel()) / 10,
    "special": lambda p, g, x, t: pt.sigmoid(g) + pt.erf(x) * pt.round(p) + pt.arctan2(g, p) / 9,
    "fill": lambda p, g, x, t: pt.ones_like(p) * g.sum() + pt.zeros_like(g),
}


OPAQUE = {
    "product": lambda p, g, x, t: 0.1 * (g + x) @ (g + x).T @ pt.tanh(p),
    "sort": lambda p, g, x, t: pt.sort(pt.sort(g * 2 + x, axis=0) * p, axis=1) / t,
    "scatter": lambda p, g, x, t: pt.set_subtensor((g / abs(g).max())[0], x[0] + 1),
    "special": lambda p, g, x, t: (
        pt.i0(0.1 * (g + x)) * pt.constant(np.array([0.5, 0.25, 0.125, 1]))[t]
    ),
    "closure": lambda p, g, x, t: g * pytensor.shared(np.arange(4.0)) + x,
}


def from_formula(formula):
    @rule
    def custom(p, g, state, t):
        state.x = formula(p, g, state.x, t)
        return state.x

    return custom


def assert_every_operation_matches(make_run, dtype):
    values = np.array([0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 1e-30, np.inf, -np.inf, np.nan], dtype)
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    on_integers = ["add", "sub", "mul", "int_div", "mod", "abs", "sign", "neg", "maximum", "invert"]

    @rule
    def everything(p, g, state, t):
        for name in ELEMENTWISE:
            op = getattr(ps, name)
            args = {"switch": (p > 0, p, g), "clip": (p, -abs(g), abs(g)), "invert": (p > 0,)}
            args |= dict.fromkeys(["and_", "or_", "xor"], (p > 0, g > 0))
            count = op.nin if op.nin > 0 else 2
            setattr(state, name, Elemwise(op)(*args.get(name, (p, g)[:count])))
            if name in on_integers:
                whole = (pt.switch(p > 0, t + 6, -t - 6), pt.switch(g > 0, t + 2, -t - 2))
                setattr(state, f"whole_{name}", Elemwise(op)(*whole[:count]))
        return 0

    fused, plain = make_run(everything, a), Run(everything, a, fused=False)
    with np.errstate(all="ignore"):
        fused.step(b), plain.step(b)
    for name in [*ELEMENTWISE, *(f"whole_{name}" for name in on_integers)]:
        slot = f"everything.{name}"
        # PyTensor's back ends disagree with one another on these.
        usual = np.isfinite(a) & np.isfinite(b) if name in ("int_div", "mod", "sign") else ...
        np.testing.assert_allclose(
            fused.state(slot)[usual], plain.state(slot)[usual], 1e-6, err_msg=name
        )
    return fused
