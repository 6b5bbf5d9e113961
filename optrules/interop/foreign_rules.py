"""Runs a rule from another library inside a wrapper."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt

from optrules.defining.definition import AnyRule
from optrules.graph import Tensor
from optrules.graph.precision import as_given
from optrules.interop import pytensor_ml
from optrules.pickling import Stored
from optrules.stacks.parameters import Parameter


@dataclass(frozen=True)
class WithOptions(Stored):
    """A `functools.partial` that compares by value, as rules must."""

    rule: AnyRule
    options: dict[str, object]

    def __call__(self, *args: object, **options: object) -> object:
        return self.rule(*args, **self.options | options)


def foreign_updates(
    rule: Callable[..., Any], grads: list[Tensor], params: list[Parameter]
) -> dict[Tensor, Tensor]:
    """The rule's updates, each in its variable's dtype."""
    result = rule(list(grads), [p.variable for p in params])
    if pytensor_ml.holds_gradients(result):
        raise TypeError("A wrapped rule must return steps, but this chain ends with gradients.")
    try:
        updates = dict(result)
    except (TypeError, ValueError):
        raise TypeError(
            f"A wrapped rule must return updates as a dict or as pairs, not {result!r}."
        ) from None
    for variable, value in updates.items():
        if isinstance(variable, pt.TensorVariable):
            updates[variable] = as_given(pt.as_tensor_variable(value).astype(variable.dtype))
    return updates
