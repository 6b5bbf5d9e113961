"""Optimizers for PyTensor: `updates = optrules.adam(loss, params)`.

The names in `__all__`, here and in the modules that it lists, are the whole public interface.
"""

# `adam` names both a module and a rule. Importing eagerly makes the rule win in any import order.
from optrules import gpu, schedules
from optrules.adadelta import adadelta
from optrules.adam import adam
from optrules.adasecant import adasecant
from optrules.clipping import clip, nan_guard
from optrules.config.reading import from_config, get, names
from optrules.config.writing import to_config
from optrules.constraints import max_norm
from optrules.core.kinds import Count, Fraction, Limit, NonNegative
from optrules.core.rules import Rule, rule, wrapper
from optrules.cpu.threads import get_num_threads, set_num_threads
from optrules.momentum import momentum
from optrules.rmsprop import rmsprop
from optrules.sgd import sgd

__all__ = [
    "Count",
    "Fraction",
    "Limit",
    "NonNegative",
    "Rule",
    "adadelta",
    "adam",
    "adasecant",
    "clip",
    "from_config",
    "get",
    "get_num_threads",
    "gpu",
    "max_norm",
    "momentum",
    "names",
    "nan_guard",
    "rmsprop",
    "rule",
    "schedules",
    "set_num_threads",
    "sgd",
    "to_config",
    "wrapper",
]
