"""Pickles hold a format number, a name from this table and plain data, so classes are free to move.

After a change to the fields of one, raise `FORMAT` and convert the older fields in `load`.
"""

from importlib import import_module
from typing import Any

FORMAT = 1
HOMES = {
    "AllReduce": "graph.all_reduce",
    "ArrayFunction": "graph.array_functions",
    "Average": "state.roles",
    "Check": "graph.checks",
    "CudaStep": "gpu.step",
    "FromBlocks": "graph.blocks",
    "ToBlocks": "graph.blocks",
    "FromBfloat16": "graph.bfloat16",
    "Fused": "gpu.jax_mode",
    "FusedStep": "fusion.op",
    "InGenerator": "records.entries",
    "InVariable": "records.entries",
    "LayerRecord": "records.record",
    "Metric": "state.roles",
    "NeedsCuda": "gpu.jax_entry",
    "NeedsJax": "fusion.in_jax",
    "Normal": "graph.noise",
    "NormOp": "graph.norms",
    "Occasional": "graph.occasional",
    "OnArrays": "graph.array_functions",
    "RaiseOnHost": "fusion.in_jax",
    "Ranks": "ranks.agreement",
    "Record": "records.record",
    "Rule": "calling.rules",
    "Schedule": "defining.schedule",
    "ShapeCheck": "graph.checks",
    "StepsLast": "fusion.atomic",
    "ThisArray": "defining.kinds",
    "ToBfloat16": "graph.bfloat16",
    "WithOptions": "interop.foreign_rules",
    "built_in": "defining.definition",
    "definition_of": "defining.definition",
    "wrapper_of": "calling.rules",
}


class Stored:
    """Pickles as its name in `HOMES`, and its fields."""

    def __reduce__(self) -> tuple[object, ...]:
        name = next(kind.__name__ for kind in type(self).__mro__ if kind.__name__ in HOMES)
        return load, (FORMAT, name), self.__getstate__()


def reduced(name: str, *args: object) -> tuple[object, ...]:
    """What `__reduce__` returns, for a value that a call of `name` makes again."""
    return load, (FORMAT, name, *args)


def load(version: int, name: str, *args: object) -> Any:
    """With no arguments it gives a blank object, which pickle then fills."""
    if version > FORMAT:
        raise ValueError(
            f"This pickle has format {version}, and this optrules reads up to {FORMAT}. "
            "Upgrade optrules."
        )
    return find(name)(*args) if args else object.__new__(find(name))


def find(name: str) -> Any:
    return getattr(import_module(f"optrules.{HOMES[name]}"), name)
