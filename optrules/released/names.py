"""Where things were in release 1819164, since pickles name them by their modules."""

import sys
from importlib import import_module

# Modules that were at the top of the package, by the folder that they are in now.
_MOVED = {
    "rules": "adabelief adafactor adagain adagrad adamax adamdelta eve lamb lion muon nadam "
    "prodigy radam rprop schedule_free smorms3 soap",
    "wrappers": "accumulation averaging decorrelate guard mean_normalize momentum regularization "
    "scaling sparse_rows variance_reduction",
    "solvers": "lbfgs line_search natural_gradient sam svrg",
    "variational": "advi",
    "core": "running_average",
}
_MODULES = {old: f"{folder}.{old}" for folder, names in _MOVED.items() for old in names.split()} | {
    "groups": "wrappers.freeze",
    "graph.eigenbasis": "released.eigenbasis",
}
_NAMES = {
    "clipping.nan_guard": "wrappers.guard.nan_guard",
    "core.record.Place": "core.record.LayerRecord",
    "core.rules.rule": "core.decorators.rule",
    "core.rules.wrapper": "core.decorators.wrapper",
    "groups.partition": "core.partition.partition",
    "svrg._WithSnapshot": "core.rules.wrapper_of",
    "variational.fit": "variational.fitting.fit",
}


def keep_old_names() -> None:
    for old, new in _MODULES.items():
        sys.modules[f"optrules.{old}"] = import_module(f"optrules.{new}")
    for old, new in _NAMES.items():
        (old_module, old_name), (module, name) = (
            f"optrules.{x}".rsplit(".", 1) for x in (old, new)
        )
        setattr(import_module(old_module), old_name, getattr(import_module(module), name))
