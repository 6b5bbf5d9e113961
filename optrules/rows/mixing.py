"""Refuses mathematics that needs a whole table, when it is given only some of its rows.

Those rows are a tensor whose first length is unknown, and no other length in a step is. Work within
a row is always right. A sum over rows is right only if each absent row would add nothing to it.
"""

from collections.abc import Iterable

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.graph.op import Op
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, SpecifyShape
from pytensor.tensor.subtensor import Subtensor, get_idx_list

from optrules.graph import Tensor
from optrules.graph.norms import NormOp
from optrules.graph.precision import operands, scalar_behind, settle
from optrules.plan.dataflow import postorder


class NeedsWholeTable(ValueError):
    """Its argument is the parameter's name. The engine adds who needed it."""


def require_whole(*params: Tensor, axes: tuple[int, ...] | None = None) -> None:
    """Refuse to run inside `sparse_rows`, where each of these parameters would be only some rows.

    Sums and norms over rows are refused without this. Call it if the other rows must move too, as
    in an average over steps, or if you read `p.type.shape[0]`. With `axes`, it refuses only if
    they include axis 0.
    """
    for p in params:
        if None in p.type.shape and (axes is None or 0 in axes):
            raise NeedsWholeTable(p.name)


class RowMixing:
    """Follows each tensor of rows: whose they are, and what the absent ones would hold if known."""

    def __init__(self) -> None:
        self._rows: dict[Tensor, tuple[str, float | None]] = {}
        self._counts: dict[Tensor, str] = {}  # Numbers made from the number of rows.
        self._seen: set[Tensor] = set()

    def note(self, rows: Tensor, label: str, absent: float | None = None) -> None:
        self._rows[rows] = label, absent
        self._seen.add(rows)

    def check(self, values: Iterable[Tensor]) -> None:
        def inputs(x: Tensor) -> list[Tensor]:
            return x.owner.inputs if x.owner and x not in self._seen else []

        for x in postorder(map(settle, values), inputs):
            if inputs(x):
                self._follow_count(x)
                self._follow_rows(x)
                self._seen.add(x)

    def _follow_count(self, value: Tensor) -> None:
        op, inputs = value.owner.op, value.owner.inputs
        if isinstance(op, Shape) and inputs[0] in self._rows:
            self._counts[value] = self._rows[inputs[0]][0]
        elif labels := [self._counts[x] for x in inputs if x in self._counts]:
            is_cast = bool(operands(value, ps.Cast))
            if isinstance(op, Elemwise) and "float" in value.dtype and not is_cast:  # As in a mean.
                raise NeedsWholeTable(labels[0])
            if is_cast or _holds_a_count(value):
                self._counts[value] = labels[0]

    def _follow_rows(self, value: Tensor) -> None:
        op, inputs = value.owner.op, value.owner.inputs
        given = [self._rows[x] for x in inputs if x in self._rows]
        if not given or isinstance(op, Shape):
            return
        label, fills = given[0][0], {absent for _, absent in given}
        if isinstance(op, Elemwise):
            self._rows[value] = label, _absent_after(op.scalar_op, list(map(self._absent, inputs)))
        elif None in getattr(value.type, "shape", ()):
            is_view = isinstance(op, DimShuffle | Reshape | SpecifyShape | Join | Subtensor)
            keeps = is_view or type(op).__name__ == "JoinDims" or _neutral(op) == 0
            self._rows[value] = label, 0 if keeps and fills == {0} else None
        elif fills != {_neutral(op)} or None in fills:
            raise NeedsWholeTable(label)

    def _absent(self, value: Tensor) -> float | None:
        if value in self._rows:
            return self._rows[value][1]
        scalar = scalar_behind(value)
        while scalar is not None and scalar.owner and len(scalar.owner.inputs) == 1:
            if not isinstance(getattr(scalar.owner.op, "scalar_op", None), ps.Cast):
                break
            scalar = scalar.owner.inputs[0]
        return scalar.data.item() if isinstance(scalar, Constant) else None


def _absent_after(op: ps.ScalarOp, args: list[float | None]) -> float | None:
    if isinstance(op, ps.Switch):
        condition, *choices = args
        if condition is not None:
            return choices[0] if condition else choices[1]
        return choices[0] if choices[0] == choices[1] else None
    if (isinstance(op, ps.Mul | ps.AND) and 0 in args) or (op == ps.true_div and args[0] == 0):
        return 0
    if isinstance(op, ps.Invert):
        return None if args[0] is None else not args[0]
    if None in args:
        return None
    with np.errstate(all="ignore"):
        kind = bool if isinstance(op, ps.AND | ps.OR | ps.XOR) else np.float64
        return float(op.impl(*map(kind, args)))


def _neutral(op: Op) -> float | None:
    """What a row can hold without changing the result of an Op that combines rows."""
    if isinstance(op, NormOp) or isinstance(getattr(op, "core_op", op), Dot):
        return 0
    known = {ps.Add: 0, ps.OR: 0, type(ps.maximum): 0, ps.AND: 1}
    return known.get(type(op.scalar_op)) if isinstance(op, CAReduce) else None


def _holds_a_count(value: Tensor) -> bool:
    """Given one among its inputs. `x.shape[i]` does not, for an axis other than the rows'."""
    node = value.owner
    (source,) = operands(node.inputs[0], ps.Cast) or node.inputs[:1]
    if isinstance(node.op, Subtensor) and source.owner and isinstance(source.owner.op, Shape):
        (index,) = get_idx_list(node.inputs, node.op.idx_list)
        shape = source.owner.inputs[0].type.shape
        return not isinstance(index, Constant) or shape[index.data] is None
    return isinstance(node.op, Elemwise | DimShuffle | CAReduce | Subtensor)
