"""Finds what the pickles of earlier releases name, by the modules that it was in."""

import sys
from importlib import import_module
from operator import attrgetter
from types import ModuleType

import optrules
from optrules import clipping, groups, pickling, toolkit
from optrules.calling.rules import Rule, Wrapper
from optrules.defining.definition import definition_of
from optrules.released import records

# Modules that were at the top of the package, by the folder that they are in now.
_FOLDERS = {
    "rules": "adabelief adafactor adagain adagrad adamax adamdelta eve lamb lion muon nadam "
    "prodigy radam rprop schedule_free smorms3 soap",
    "wrappers": "accumulation averaging decorrelate guard mean_normalize momentum regularization "
    "scaling sparse_rows variance_reduction",
    "solvers": "lbfgs line_search natural_gradient sam",
}
_MOVED = {old: f"{folder}.{old}" for folder, names in _FOLDERS.items() for old in names.split()}
_MOVED |= {"solvers.svrg": "svrg", "graph.eigenbasis": "released.eigenbasis"}
_IN_CORE = (
    "convergence counting decorators definition entries explanation foreign inner kinds objective "
    "partition presets ranks record roles row_mixing rules running_average schedule state"
)
_RENAMED = {
    "_definition_of": definition_of,
    "Wrapper": Wrapper,
    "InBfloat16": records.InBfloat16,
    "Record": records.OldRecord,
    "Place": records.OldLayerRecord,
    "LayerRecord": records.OldLayerRecord,
}


def resolve_old_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"optrules.{old}"] = import_module(f"optrules.{new}")
    for name in (f"optrules.core.{x}" for x in _IN_CORE.split()):
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = _from_core
    vars(clipping)["nan_guard"], vars(groups)["freeze"] = optrules.nan_guard, optrules.freeze
    for kind in (Rule, Wrapper):  # The path to a rule's function went through this.
        setattr(kind, "_definition", property(attrgetter("definition")))  # noqa: B010


def _from_core(name: str) -> object:
    if name in pickling.HOMES and name not in _RENAMED:
        return pickling.find(name)
    if name in _RENAMED:
        return _RENAMED[name]
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(toolkit, name, None) or getattr(optrules, name)
