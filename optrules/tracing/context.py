"""What passes between the layers of a stack while it is traced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import pytensor.tensor as pt

from optrules.graph import Scalar, Tensor
from optrules.graph.precision import settle
from optrules.rows.indexing import Rows
from optrules.stacks.parameters import Parameter
from optrules.stacks.stack import Layer
from optrules.state.codecs import EXACT, Codec
from optrules.state.slots import Storage
from optrules.tracing.objective import Bounds

Tensors = dict[Parameter, Tensor]
Condition = Tensor | None  # A boolean scalar. None is always true.


@dataclass(frozen=True)
class Context:
    """What a layer gets from those around it.

    `tensors` is what it sees as the parameters, which for those in `rows` is only some rows.
    Its work counts only while `active`, and for a parameter only while that is also `present`.
    `taken` is the number of steps so far, and `t` one more.
    """

    tensors: Tensors
    present: Mapping[Parameter, Condition]
    taken: Tensor
    t: Tensor
    loss: Tensor | None
    rate_factors: Mapping[Parameter, Scalar]
    active: Condition = None
    rows: Mapping[Parameter, Rows] = field(default_factory=dict)
    codecs: Mapping[Parameter, Codec] = field(default_factory=dict)
    bounds: tuple[Bounds, ...] = ()

    def storage(self, p: Parameter) -> Storage:
        return Storage(self.rows.get(p), self.codecs.get(p, EXACT))


@dataclass(frozen=True)
class Outcome:
    """For each parameter: its step, and the gradient and rate that its rule used.

    `stepped` is whether that rule ran, and `present` whether the parameter took part.
    """

    steps: Tensors
    gradients: Tensors
    rates: dict[Parameter, Scalar | None]
    stepped: dict[Parameter, Condition]
    present: dict[Parameter, Condition]


class Handover(NamedTuple):
    """What a layer gave its neighbours: a condition, a gradient or loss, or a step or rate."""

    layer: Layer
    conditions: list[Tensor]
    gradients: list[Tensor]
    steps: list[Tensor]


def both(first: Condition, second: Condition) -> Condition:
    return second if first is None else first if second is None else first & second


def either(conditions: Sequence[Condition]) -> Condition:
    distinct = list(dict.fromkeys(conditions))
    return None if None in distinct else reduce(pt.or_, distinct)


def zero_unless(when: Condition, value: Tensor, like: Tensor) -> Tensor:
    return value if when is None else settle(pt.switch(when, value, pt.zeros_like(like)))
