"""Jacobians by columns, which suits many residuals and few parameters."""

from collections.abc import Callable, Sequence

import pytensor.tensor as pt
from pytensor.gradient import grad
from pytensor.graph.replace import graph_replace, vectorize_graph

from optrules.graph import Tensor


def jacobian_times(values: Tensor, variables: list[Tensor], directions: Sequence[Tensor]) -> Tensor:
    """J·v, as the derivative of uᵀ·J·v in u, since more Ops have a gradient than a pushforward."""
    weights = values.type()
    pulled = grad(None, variables, known_grads={values: weights}, disconnected_inputs="ignore")
    pairs = zip(pulled, directions, strict=True)
    along = pt.add(*((x * v).sum() for x, v in pairs if 0 not in v.type.shape))
    pushed = grad(along, weights, disconnected_inputs="ignore")
    return graph_replace(pushed, {weights: values}, strict=False)  # Only its shape is left.


def jacobian(
    values: Tensor, variables: list[Tensor], parts: Callable[[Tensor], list[Tensor]], eye: Tensor
) -> Tensor:
    """`parts` cuts a row of `eye` into a tensor for each variable."""
    direction = pt.dvector()
    return vectorize_graph(jacobian_times(values, variables, parts(direction)), {direction: eye}).T


def too_large(name: str, count: int, most_entries: int) -> str:
    return (
        f"The Jacobian for {count:,} parameters would have more than {name}'s limit of "
        f"{most_entries:,} entries. Use fewer residuals, use lbfgs, or raise max_entries."
    )
