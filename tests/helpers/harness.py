"""Runs a rule on gradients that are given directly."""

import copy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import get_mode

from optrules import Rule
from optrules.fusion.op import FusedStep
from optrules.stacks.stack import walk

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"
SHAPES = [(3, 4), (4,), (), (0, 2), (1,), (2, 1, 3)]

needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")
needs_torch = pytest.mark.needs_torch  # scripts/test selects by it, and conftest.py skips by it.
needs_c = pytest.mark.skipif(not pytensor.config.cxx, reason="there is no C++ compiler")

NUMBA, C, PYTHON = "NUMBA", pytest.param("CVM", marks=needs_c), "FAST_COMPILE"
IN_PLACE = pytensor.Mode("py", "fast_run")  # Every rewrite, and no compiler to wait for.
# Most tests are about the step, and would spend half their time on PyTensor's rewrites.
QUICK = get_mode(PYTHON).clone(optimizer="merge")
TORCH = pytest.param("PYTORCH", marks=needs_torch)
JAX = pytest.param("JAX", marks=needs_jax)
# FAST_COMPILE runs the same native kernels as the other CPU modes, and compiles nothing else.
PATHS = [
    *(pytest.param({"fused": x}, id="fused" if x else "plain") for x in (True, False)),
    pytest.param({"mode": "JAX"}, marks=needs_jax, id="jax"),
]


def slow_unless(in_ci, *values, id=None):
    """A case of a parametrized test."""
    return pytest.param(*values, id=id, marks=() if in_ci else pytest.mark.slow)


class Late:
    """Stands for a rule that can be made only once the parameters are."""

    def __init__(self, make):
        self.make = make

    @staticmethod
    def resolve(rule, params):
        return rule.make(params) if isinstance(rule, Late) else rule


def needs_loss(rule):
    return any(isinstance(x, Rule) and x.definition.needs_loss for x in walk(rule))


def needs_objective(rule):
    return any(isinstance(x, Rule) and x.definition.needs_objective for x in walk(rule))


def loss_of(grads):
    """A loss that varies from step to step, for rules that need one."""
    return 1 + sum(float(np.abs(g)[np.isfinite(g)].sum()) for g in map(np.asarray, grads))


class Run:
    def __init__(self, rule, *values, mode=QUICK, names="abcdefghijklmnopqrstuvwxyz", **options):
        values = [x if isinstance(x, np.ndarray) else np.array(x, "float64") for x in values]
        labels = [*names, *[None] * len(values)]
        self.params = [pytensor.shared(x, name) for x, name in zip(values, labels, strict=False)]
        self.grads = [pt.tensor(dtype=x.dtype, shape=(None,) * x.ndim) for x in values]
        rule, self.loss = Late.resolve(rule, self.params), pytensor.shared(0.0)
        if needs_loss(rule):
            options["loss"] = self.loss
        if needs_objective(rule):
            pairs = zip(self.params, self.grads, strict=True)
            options["loss"] = sum((p * (g + p / 8)).sum(dtype="float64") for p, g in pairs)
        self.updates = rule(self.grads, self.params, **options)
        self.function = self._compiled(mode)

    def _compiled(self, mode):
        return pytensor.function(
            self.grads, [], updates=self.updates, mode=mode, on_unused_input="ignore"
        )

    def in_mode(self, mode):
        """The same variables and updates, compiled again."""
        other = copy.copy(self)
        other.function = self._compiled(mode)
        return other

    def step(self, *grads, loss=None):
        """Returns the new value of a lone parameter, or a list of them all."""
        self.loss.set_value(loss_of(grads) if loss is None else loss)
        self.function(*(np.asarray(g, p.dtype) for g, p in zip(grads, self.params, strict=True)))
        return self.values[0] if len(self.params) == 1 else self.values

    @property
    def values(self):
        return [np.array(p.get_value()) for p in self.params]

    def state(self, slot):
        """One slot's values for all parameters, flat, whether or not they are packed."""
        found = [x for x in self.updates if (x.name or "").split("[")[0] == slot]
        return np.concatenate([np.ravel(x.get_value()) for x in found])

    def bits(self, leaving_out=()):
        return {
            x: np.asarray(x.get_value()).tobytes()
            for x in self.updates
            if not (x.name or "").startswith(leaving_out)
        }


def widened(state):
    """A state dict with its bfloat16 bits as floats, under their plain names."""
    return {
        name.replace(":bfloat16", ""): (
            (np.array(x, "int32") << 16).view("float32") if ":bfloat16" in name else x
        )
        for name, x in state.items()
    }


def fused_steps(function):
    return [node.op for node in function.maker.fgraph.toposort() if isinstance(node.op, FusedStep)]


def normal(seed, shapes, dtype="float64"):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def mixed(seed):
    values = normal(seed, SHAPES)
    return [x.astype("float32") if i % 2 else x for i, x in enumerate(values)]


def finish(run, make=mixed, steps=5):
    for seed in range(1, steps + 1):
        run.step(*make(seed))
    return run.values


def assert_close(actual, wanted, rtol=1e-10, atol=0.0):
    if isinstance(actual, list):
        for a, w in zip(actual, wanted, strict=True):
            np.testing.assert_allclose(a, w, rtol, atol, equal_nan=False)
    else:
        np.testing.assert_allclose(actual, wanted, rtol, atol, equal_nan=False)


def assert_same_steps(actual, wanted, start, rtol=1e-5):
    """Compare the distance moved, since a whole step can hide in a tolerance on the parameters."""
    for a, w, s in zip(actual, wanted, start, strict=True):
        s = np.asarray(s)
        moved, rounding = np.asarray(w, "float64") - s, 4 * np.finfo(s.dtype).eps * abs(s)
        allowed = rtol * abs(moved).max(initial=0) + rounding
        error = abs(np.asarray(a, "float64") - s - moved)
        assert (error <= allowed).all(), f"moved by {a - s}, not {moved}"


def python(*args, **options):
    """Run a new interpreter, and return what it prints."""
    done = subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
