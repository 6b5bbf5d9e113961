"""Resolves `only=` and `exclude=` to parameters."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from pytensor.graph.basic import Variable

from optrules.defining.kinds import ByParameter, CleanSelector
from optrules.graph import Tensor
from optrules.stacks.parameters import Parameter


def select(
    wrapper: str,
    params: list[Parameter],
    model: list[Parameter],
    only: "CleanSelector | None",
    exclude: "CleanSelector | None",
) -> list[Parameter]:
    """Choose among `params`, which in a partition are one group of the `model`."""
    kept = set(params)
    if only is not None:
        kept &= matches(only, model, f"{wrapper}'s only")
    if exclude is not None:
        kept -= matches(exclude, model, f"{wrapper}'s exclude")
    if not kept:
        given = f"only={only!r}" if exclude is None else f"exclude={exclude!r}"
        raise ValueError(f"{wrapper}'s {given} leaves it no parameter to act on.")
    return [p for p in params if p in kept]


def matches(selector: CleanSelector, params: list[Parameter], where: str) -> set[Parameter]:
    if isinstance(selector, tuple):
        return set().union(*(matches(each, params, where) for each in selector))
    if isinstance(selector, str):
        # A name such as "W[0]" does not match itself as a glob.
        found = {p for p in params if p.name == selector or fnmatchcase(p.name or "", selector)}
    elif isinstance(selector, Variable):
        found = {p for p in params if p.variable is selector}
    elif callable(selector):
        found = {p for p in params if selector(p.variable)}
    else:
        found = {p for p in params if p.array is selector.array}
    if not found:
        labels = ", ".join(p.label for p in params)
        raise ValueError(
            f"{where}={selector!r} matches no parameter. The parameters are: {labels}."
        )
    return found


def numbers_for(
    value: Callable[[Tensor], object] | Sequence[tuple[CleanSelector, float]],
    kind: ByParameter,
    params: list[Parameter],
    model: list[Parameter],
    where: str,
) -> dict[Parameter, float]:
    """Each gets the number of the first selector that matches it, or else 1."""
    if callable(value):
        return {p: kind.number(value(p.variable), f"{where} for {p.label}") for p in params}
    numbers = dict.fromkeys(params, 1.0)
    for selector, number in reversed(value):
        numbers |= dict.fromkeys(matches(selector, model, where), number)
    return numbers
