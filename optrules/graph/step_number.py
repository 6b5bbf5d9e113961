"""The `t` of a rule and the `k` of a schedule, for which `==` compares values."""

from numbers import Number
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.variable import TensorVariable

from optrules.graph import Tensor


class StepNumber(TensorVariable):
    """For any other tensor, `t == 1` and `t % 10 == 0` would be quietly false."""

    __hash__ = TensorVariable.__hash__

    def __eq__(self, other: object) -> Any:
        return pt.eq(self, other) if isinstance(other, Number) else self is other

    def __ne__(self, other: object) -> Any:
        return pt.neq(self, other) if isinstance(other, Number) else self is not other

    def __add__(self, other: object) -> Tensor:
        return step_number(super().__add__(other))

    def __sub__(self, other: object) -> Tensor:
        return step_number(super().__sub__(other))

    def __mod__(self, other: object) -> Tensor:
        return step_number(super().__mod__(other))

    def __floordiv__(self, other: object) -> Tensor:
        return step_number(super().__floordiv__(other))


def step_number(value: Tensor) -> Tensor:
    """`settle` takes this node out again."""
    return Apply(Elemwise(ps.identity), [value], [StepNumber(value.type, None)]).outputs[0]
