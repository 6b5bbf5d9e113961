"""The dicts that pass along pytensor-ml's `chain`, which map a parameter θ to θ + g or θ + Δ."""

import sys
from collections.abc import Mapping
from typing import Any, TypeGuard

import pytensor.scalar as ps

from optrules.graph import Tensor
from optrules.graph.precision import operands


def _classes() -> Any:
    """None unless the user has imported it, in which case no such dict can exist."""
    return sys.modules.get("pytensor_ml.optim.base")


def is_chained(value: object) -> TypeGuard[Mapping[Tensor, Tensor]]:
    return isinstance(value, getattr(_classes(), "Updates", ()))


def holds_gradients(value: object) -> bool:
    return isinstance(value, getattr(_classes(), "Gradients", ()))


def gradients_in(chained: Mapping[Tensor, Tensor], params: list[Tensor]) -> dict[Tensor, Tensor]:
    if isinstance(chained, _classes().Steps):
        raise ValueError(
            "These are the steps of another rule, not gradients, so following them would go "
            "uphill. Keep one rule in a chain."
        )
    return {p: _without(p, chained[p]) for p in params if p in chained}


def continued(
    chained: Mapping[Tensor, Tensor], updates: Mapping[Tensor, Tensor], params: list[Tensor]
) -> dict[Tensor, Tensor]:
    """The rule's updates, with the state of the stages before it, marked as steps."""
    trainable = _classes().TrainableParameter
    # A parameter of another rule still maps to θ + g there.
    state = {x: value for x, value in chained.items() if not isinstance(x, trainable)}
    return _classes().Steps({**updates, **state, **{p: updates.get(p, p) for p in params}})


def _without(p: Tensor, value: Tensor) -> Tensor:
    """Subtracting θ would lose the digits of a small gradient, so take the sum apart if it can."""
    terms = operands(value, ps.Add)
    return terms[1] if len(terms) == 2 and terms[0] is p else value - p
