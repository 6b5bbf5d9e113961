"""One Adam step on given float32 gradients, as each library does it.

Each builder takes the shapes, and whether to add a global clip and a finite guard.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt

import optrules

Shapes = Sequence[tuple[int, ...]]
Step = Callable[[], object]
RATE = 1e-3
pytensor.config.floatX = "float32"  # The peers need this to stay in float32.


def arrays(shapes: Shapes, seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


LARGE = [(2000, 1000)] * 8
MANY = [(32, 32)] * 50 + [(32,)] * 50


def pytensor_step(rule: Callable[..., Any], shapes: Shapes, mode: str = "NUMBA") -> Step:
    params, grads = (
        [pytensor.shared(x, f"{name}{i}", borrow=True) for i, x in enumerate(arrays(shapes, seed))]
        for seed, name in enumerate("pg")
    )
    return pytensor.function([], [], updates=rule(grads, params), mode=mode)


def bare_rule(grads: list[Any], params: list[Any]) -> dict[Any, Any]:
    return {p: p - np.float32(RATE) * g for p, g in zip(params, grads, strict=True)}


def optrules_rule(stack: bool) -> Any:
    return optrules.clip(optrules.nan_guard(optrules.adam)) if stack else optrules.adam


def pymc_rule(stack: bool) -> Any:
    import pymc

    def guarded(grads: list[Any], params: list[Any]) -> dict[Any, Any]:
        # PyMC has no guard, so this is what its users write.
        clipped, norm = pymc.total_norm_constraint(grads, 1.0, return_norm=True)
        bad = pt.isnan(norm) | pt.isinf(norm)
        return {x: pt.switch(bad, x, new) for x, new in pymc.adam(clipped, params, RATE).items()}

    return guarded if stack else partial(pymc.adam, learning_rate=RATE)


def pytensor_ml_rule(stack: bool) -> Any:
    from pytensor_ml import optim

    rule = optim.adam(RATE)
    return (
        optim.apply_if_finite(optim.chain(optim.clip_by_global_norm(1.0), rule)) if stack else rule
    )


def optax_step(shapes: Shapes, stack: bool) -> Step:
    import jax
    import optax

    rule = optax.adam(RATE)
    if stack:
        rule = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), rule), 10**9)
    params, grads = ([jax.numpy.array(x) for x in arrays(shapes, seed)] for seed in (0, 1))
    carried = [params, rule.init(params)]

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, grads: Any) -> Any:
        steps, state = rule.update(grads, state, params)
        return optax.apply_updates(params, steps), state

    def step() -> None:
        carried[:] = update(*carried, grads)
        carried[0][0].block_until_ready()

    return step


def torch_step(shapes: Shapes, stack: bool) -> Step:
    import torch

    params = [torch.from_numpy(x).requires_grad_() for x in arrays(shapes, 0)]
    for p, g in zip(params, arrays(shapes, 1), strict=True):
        p.grad = torch.from_numpy(g)
    optimizer = torch.optim.Adam(params, RATE, fused=True)

    def guarded() -> None:
        if torch.nn.utils.clip_grad_norm_(params, 1.0).isfinite():
            optimizer.step()

    return guarded if stack else optimizer.step


def memory_loop(shapes: Shapes, slots: int = 2) -> Step:
    """Moves the bytes of a rule with that many slots, on all cores and with next to no arithmetic.

    It reads the gradient, and reads and writes the parameter and each slot. The default is Adam's.
    """
    names = [f"x{i}" for i in range(1 + slots)]
    lines = [f"def move(g, {', '.join(names)}):", "  for i in numba.prange(g.size):"]
    scope: dict[str, Any] = {"numba": numba}
    exec("\n".join([*lines, *(f"    {x}[i] += g[i]" for x in names)]), scope)
    size = sum(int(np.prod(shape)) for shape in shapes)
    # Each starts at another place in its page, or else they would fight for the same cache sets.
    streams = [x[80 * i :][:size] for i, x in enumerate(arrays([(size + 2000,)] * (2 + slots), 0))]
    return partial(numba.njit(parallel=True)(scope["move"]), *streams)


def contenders(shapes: Shapes, stack: bool) -> dict[str, Step]:
    """optrules, and each peer that is installed."""
    modes = {"Numba": "NUMBA"} | ({"C": "CVM"} if pytensor.config.cxx else {})
    rules = {"optrules": optrules_rule} | ({"PyMC": pymc_rule} if find_spec("pymc") else {})
    steps = {
        f"{name}, {label}": pytensor_step(rule(stack), shapes, mode)
        for name, rule in rules.items()
        for label, mode in modes.items()
    }
    if find_spec("pytensor_ml"):
        steps["pytensor-ml, Numba"] = pytensor_step(pytensor_ml_rule(stack), shapes)
    if find_spec("torch"):
        steps["torch, fused"] = torch_step(shapes, stack)
    if find_spec("optax"):
        steps["optax, jitted"] = optax_step(shapes, stack)
    return steps
