"""Every registered rule and wrapper, ready to run."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from harness import Late
from pytensor.gradient import disconnected_grad

import optrules
from optrules.defining.definition import RULES_AND_WRAPPERS

PUBLIC = {
    x: getattr(module, x) for module in (optrules, optrules.distributed) for x in module.__all__
}
REQUIRED = {
    "accumulate": {"every": 2},
    "box": {"low": -0.75, "high": 1.0},
    "clip_each": {"max_norm": 1.5},
    "clip_update": {"limit": 0.0008},
    "clip_value": {"limit": 0.5},
    "decorrelate": {"after": 2},
    "freeze": {"only": "b"},
    "gradient_noise": {"seed": 0},
    "local_average": {"models": 2},
    "local_sgd": {"every": 2},
    "lookahead": {"every": 2},
    "max_norm": {"limit": 1.5},
    "penalty": {"l1": 0.01, "l2": 0.02},
    "plateau": {"patience": 1, "window": 2, "min_scale": 0.4},
    "project": {"function": pt.tanh},
    "scale_gradient": {"factor": 0.5},
    "scale_rate": {"factors": {"b": 0.5}},
    "scale_update": {"factor": 0.5},
    "soap": {"every": 2},
    "weight_decay": {"rate": 0.05},
}


# These hold variables, so they are made of the parameters, which start with a matrix and its bias.
FROM_PARAMETERS = {
    "levenberg_marquardt": lambda *params: {
        "residuals": pt.concatenate([pt.exp(p.astype("float64")).ravel() - 40 for p in params])
    },
    "mean_normalize": lambda w, b, *_: {"layers": [(_inputs(w), w, b)]},
    "natural_gradient": lambda *params: {
        "constraint": sum(((p - disconnected_grad(p)) ** 2).sum() for p in params)
    },
    "sparse_rows": lambda w, *_: {"tables": {w: [-1, 0, 1, 0]}},
}
DEFINITIONS = list(RULES_AND_WRAPPERS.values())
HOLDS_CODE = ["project", *FROM_PARAMETERS]
# Each has something that is neither per-element work nor a reduction.
PARTLY_FUSED = ["decorrelate", "gradient_noise", "simplex", "sparse_rows", "muon", "soap"]
REEVALUATING = [x.name for x in DEFINITIONS if x.needs_objective]
# What only a PyTensor function can run.
NOT_ON_ARRAYS = ["decorrelate", "simplex", "sparse_rows", *REEVALUATING]
PRINTABLE = [x for x in DEFINITIONS if x.name not in PARTLY_FUSED + REEVALUATING]
# The base rules that work from gradients alone.
FIRST_ORDER = [name for name in optrules.names() if name not in REEVALUATING]
# CI runs the costliest checks on these alone. They differ in their state, passes and reductions.
VARIED = ["adam", "adafactor", "prodigy", "muon", "accumulate", "clip", "nan_guard", "plateau"]
VARIED += ["max_norm", "partition", "gradient_noise", "low_precision", "data_parallel"]


def _inputs(w):
    shape = w.get_value(borrow=True).shape[:1]
    return pytensor.shared(np.linspace(0, 0.3, *shape, dtype=w.dtype), shape=shape)


def build(definition, around=lambda rule: rule, **options):
    """A rule, or for those that hold variables a `Late` one. `around` wraps it."""
    public, name = PUBLIC[definition.name], definition.name
    if name in optrules.distributed.__all__:
        pytest.importorskip("mpi4py")  # A GPU machine may lack it.
    options = REQUIRED.get(name, {}) | options
    inner = [] if definition.role == "rule" else [optrules.adam]
    if name in FROM_PARAMETERS:
        return Late(lambda p: around(public(*inner, **FROM_PARAMETERS[name](*p) | options)))
    if definition.role == "partition":
        return around(public({"b": optrules.clip(optrules.rmsprop)}, optrules.adam, **options))
    return around(public(*inner, **options))


def example(definition, **options):
    """The rule itself, made of sample parameters if it needs any."""
    return Late.resolve(build(definition, **options), sample("float32"))


def sample(dtype="float64"):
    return [pytensor.shared(np.ones(x, dtype), name) for name, x in [("a", (3, 4)), ("b", (4,))]]


def guarded(rule):
    return optrules.clip(optrules.nan_guard(rule), 50)
