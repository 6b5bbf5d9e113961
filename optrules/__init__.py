"""Optimizers for PyTensor: `updates = optrules.adam(loss, params)`.

The names in `__all__`, here and in the modules that it lists, are the whole public interface.
"""

# `adam` names both a module and a rule. Importing eagerly makes the rule win in any import order.
from optrules import compat, distributed, gpu, schedules
from optrules.accumulation import accumulate
from optrules.adabelief import adabelief
from optrules.adadelta import adadelta
from optrules.adafactor import adafactor
from optrules.adagain import adagain
from optrules.adagrad import adagrad, adagrad_window
from optrules.adam import adam, adamw
from optrules.adamax import adamax
from optrules.adamdelta import adamdelta
from optrules.adasecant import adasecant
from optrules.advi import advi
from optrules.averaging import ema, local_average, lookahead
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
from optrules.core.kinds import Count, Fraction, Limit, NonNegative
from optrules.core.rules import Rule, rule, wrapper
from optrules.cpu.threads import get_num_threads, set_num_threads
from optrules.decorrelate import decorrelate
from optrules.eve import eve
from optrules.groups import freeze, partition
from optrules.guard import nan_guard
from optrules.lamb import lamb
from optrules.lbfgs import lbfgs
from optrules.line_search import line_search
from optrules.lion import lion
from optrules.mean_normalize import mean_normalize
from optrules.momentum import momentum
from optrules.muon import muon
from optrules.nadam import nadam
from optrules.natural_gradient import natural_gradient
from optrules.prodigy import prodigy
from optrules.radam import radam
from optrules.regularization import gradient_noise, penalty, weight_decay
from optrules.rmsprop import graves_rmsprop, rmsprop
from optrules.rprop import rprop
from optrules.running_average import running_average
from optrules.runs.averaged import averaged
from optrules.runs.checkpoints import load, save
from optrules.runs.metrics import metrics
from optrules.runs.snapshots import load_state_dict, reset, state_dict
from optrules.sam import sam
from optrules.scaling import plateau, scale_gradient, scale_update
from optrules.schedule_free import schedule_free_adamw
from optrules.sgd import sgd
from optrules.smorms3 import smorms3
from optrules.soap import soap
from optrules.sparse_rows import sparse_rows
from optrules.svrg import svrg
from optrules.variance_reduction import variance_reduction
from optrules.variational import fit

__all__ = [
    "Count",
    "Fraction",
    "Limit",
    "NonNegative",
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
    "advi",
    "averaged",
    "box",
    "clip",
    "clip_adaptive",
    "clip_each",
    "clip_update",
    "clip_value",
    "compat",
    "decorrelate",
    "distributed",
    "ema",
    "eve",
    "fit",
    "freeze",
    "from_config",
    "get",
    "get_num_threads",
    "gpu",
    "gradient_noise",
    "graves_rmsprop",
    "lamb",
    "lbfgs",
    "line_search",
    "lion",
    "load",
    "load_config",
    "load_state_dict",
    "local_average",
    "lookahead",
    "lower_triangular",
    "max_norm",
    "mean_normalize",
    "metrics",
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
    "to_config",
    "unit_norm",
    "variance_reduction",
    "weight_decay",
    "wrapper",
]
