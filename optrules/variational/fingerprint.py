"""Figures by which a fit's checkpoint knows the model and the data that it was for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pytensor
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from scipy.sparse import issparse, spmatrix

from optrules.graph import Tensor

if TYPE_CHECKING:
    import pymc as pm

Figures = dict[str, list[float] | None]


class Fingerprint:
    """For each variable and potential, its log density at one point, and the size of its data.

    Values outlast an upgrade of PyMC, as a hash of the graph would not. The data's size stands for
    the rows that one minibatch leaves out.
    """

    def __init__(self, approx: "pm.Approximation", replacements: Mapping[Tensor, Tensor]) -> None:
        from pymc.pytensorf import compile

        model, rng = approx.model, np.random.default_rng(0)
        terms = [*model.basic_RVs, *model.potentials]
        logps = graph_replace([model.logp([x]) for x in terms], replacements, strict=False)
        shapes = {name: x[2] for group in approx.groups for name, x in group.ordering.items()}
        point = [np.asarray(rng.uniform(0, 1, shapes[x.name]), x.dtype) for x in model.value_vars]
        options = {"mode": "FAST_COMPILE", "on_unused_input": "ignore", "random_seed": 0}
        with pytensor.config.change_flags(cxx=""), np.errstate(all="ignore"):
            values = compile(model.value_vars, logps, **options)(*point)
        self._logps = {x.name: logp for x, logp in zip(terms, logps, strict=True)}
        self._figures = {
            name: [float(value), _data_size(logp)]
            for (name, logp), value in zip(self._logps.items(), values, strict=True)
        }

    def to_save(self) -> Figures:
        """Data that a callback has swapped since the start cannot tell one problem from another."""
        return {
            name: figures if figures[1] == _data_size(self._logps[name]) else None
            for name, figures in self._figures.items()
        }

    def changed_since(self, saved: Figures) -> list[str]:
        rounding = 1e-5 if pytensor.config.floatX == "float32" else 1e-7
        changed = saved.keys() ^ self._figures.keys()
        for name in saved.keys() - changed:
            before = saved[name] or self._figures[name]
            if not np.allclose(before, self._figures[name], rounding, rounding, equal_nan=True):
                changed.add(name)
        return sorted(changed)


def _data_size(logp: Tensor) -> float:
    """The sum of the magnitudes of its arrays and of its shared numbers."""
    total = 0.0
    for x in ancestors([logp]):
        if isinstance(x, SharedVariable) and hasattr(x, "dtype"):
            total += _magnitude(x.get_value(borrow=True))
        elif isinstance(x, Constant) and np.size(x.data) > 1:
            total += _magnitude(x.data)
    return total


def _magnitude(values: np.ndarray | spmatrix) -> float:
    stored = np.asarray(values.data if issparse(values) else values)
    return float(np.nansum(abs(stored), dtype="float64"))
