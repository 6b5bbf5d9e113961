"""Optimizers for PyTensor: `updates = optrules.adam(loss, params)`.

The names in `__all__`, here and in the modules that it lists, are the whole public interface.
"""

from importlib import import_module as _import_module

# `adam` names both a module and a rule. Importing eagerly makes the rule win in any import order.
from optrules import compat, distributed, gpu, schedules, toolkit
from optrules.adadelta import adadelta
from optrules.adam import adam, adamw
from optrules.adasecant import adasecant
from optrules.advi import advi
from optrules.calling.decorators import rule, wrapper
from optrules.calling.explanation import explain
from optrules.calling.rules import Rule
from optrules.clipping import clip, clip_adaptive, clip_each, clip_update, clip_value, normalize
from optrules.config.files import load_config
from optrules.config.reading import from_config, get, names
from optrules.config.writing import to_config
from optrules.constraints import (
    box,
    lower_triangular,
    max_norm,
    non_negative,
    project,
    simplex,
    unit_norm,
)
from optrules.cpu.threads import get_num_threads, set_num_threads
from optrules.curves.curve_fit import curve_fit
from optrules.defining.kinds import Count, Fraction, Limit, NonNegative
from optrules.groups import partition
from optrules.minimizing.convergence import ConvergenceWarning
from optrules.minimizing.minimize import minimize
from optrules.optimizer import Optimizer
from optrules.rmsprop import graves_rmsprop, rmsprop
from optrules.rules.adabelief import adabelief
from optrules.rules.adafactor import adafactor
from optrules.rules.adagain import adagain
from optrules.rules.adagrad import adagrad, adagrad_window
from optrules.rules.adamax import adamax
from optrules.rules.adamdelta import adamdelta
from optrules.rules.ademamix import ademamix
from optrules.rules.eve import eve
from optrules.rules.lamb import lamb
from optrules.rules.lars import lars
from optrules.rules.lion import lion
from optrules.rules.muon import muon
from optrules.rules.nadam import nadam
from optrules.rules.prodigy import prodigy
from optrules.rules.radam import radam
from optrules.rules.rprop import rprop
from optrules.rules.schedule_free import schedule_free_adamw
from optrules.rules.smorms3 import smorms3
from optrules.rules.soap import soap
from optrules.running_average import running_average
from optrules.runs.averaged import averaged
from optrules.runs.checkpoints import load, save
from optrules.runs.metrics import metrics
from optrules.runs.model_state import guarded
from optrules.runs.snapshots import load_state_dict, reset, state_dict
from optrules.sgd import sgd
from optrules.solvers.lbfgs import lbfgs
from optrules.solvers.levenberg_marquardt import levenberg_marquardt
from optrules.solvers.line_search import line_search
from optrules.solvers.natural_gradient import natural_gradient
from optrules.solvers.sam import sam
from optrules.svrg import svrg
from optrules.variational.approximating import approximate
from optrules.variational.fitting import fit
from optrules.variational.mode import find_map
from optrules.wrappers.accumulation import accumulate
from optrules.wrappers.averaging import ema, local_average, lookahead, swa
from optrules.wrappers.cautious import cautious
from optrules.wrappers.decorrelate import decorrelate
from optrules.wrappers.freeze import freeze
from optrules.wrappers.guard import nan_guard
from optrules.wrappers.low_precision import low_precision
from optrules.wrappers.mean_normalize import mean_normalize
from optrules.wrappers.momentum import momentum
from optrules.wrappers.regularization import gradient_noise, penalty, weight_decay
from optrules.wrappers.scaling import plateau, scale_gradient, scale_rate, scale_update
from optrules.wrappers.sparse_rows import sparse_rows
from optrules.wrappers.tracking import track_norms
from optrules.wrappers.variance_reduction import variance_reduction

__version__ = "0.2.0"

__all__ = [
    "ConvergenceWarning",
    "Count",
    "Fraction",
    "Limit",
    "NonNegative",
    "Optimizer",
    "Rule",
    "accumulate",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagain",
    "adagrad",
    "adagrad_window",
    "adam",
    "adamax",
    "adamdelta",
    "adamw",
    "adasecant",
    "ademamix",
    "advi",
    "approximate",
    "averaged",
    "box",
    "cautious",
    "clip",
    "clip_adaptive",
    "clip_each",
    "clip_update",
    "clip_value",
    "compat",
    "curve_fit",
    "decorrelate",
    "distributed",
    "ema",
    "eve",
    "explain",
    "find_map",
    "fit",
    "freeze",
    "from_config",
    "get",
    "get_num_threads",
    "gpu",
    "gradient_noise",
    "graves_rmsprop",
    "guarded",
    "lamb",
    "lars",
    "lbfgs",
    "levenberg_marquardt",
    "line_search",
    "lion",
    "load",
    "load_config",
    "load_state_dict",
    "local_average",
    "lookahead",
    "low_precision",
    "lower_triangular",
    "max_norm",
    "mean_normalize",
    "metrics",
    "minimize",
    "momentum",
    "muon",
    "nadam",
    "names",
    "nan_guard",
    "natural_gradient",
    "non_negative",
    "normalize",
    "partition",
    "penalty",
    "plateau",
    "prodigy",
    "project",
    "radam",
    "reset",
    "rmsprop",
    "rprop",
    "rule",
    "running_average",
    "sam",
    "save",
    "scale_gradient",
    "scale_rate",
    "scale_update",
    "schedule_free_adamw",
    "schedules",
    "set_num_threads",
    "sgd",
    "simplex",
    "smorms3",
    "soap",
    "sparse_rows",
    "state_dict",
    "svrg",
    "swa",
    "to_config",
    "toolkit",
    "track_norms",
    "unit_norm",
    "variance_reduction",
    "weight_decay",
    "wrapper",
]


def __getattr__(name: str) -> object:
    """`optrules.torch` imports torch, so it waits until it is asked for."""
    if name != "torch":
        raise AttributeError(f"module 'optrules' has no attribute {name!r}")
    return _import_module("optrules.torch")
