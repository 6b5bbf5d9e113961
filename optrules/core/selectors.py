"""Resolves `only=` and `exclude=` to parameters."""

from fnmatch import fnmatchcase
from typing import Any

from pytensor.graph.basic import Variable

from optrules.core.arguments import Parameter


def select(wrapper: str, params: list[Parameter], only: Any, exclude: Any) -> list[Parameter]:
    kept = set(params) if only is None else _matches(only, params, f"{wrapper}'s only")
    if exclude is not None:
        kept -= _matches(exclude, params, f"{wrapper}'s exclude")
    if not kept:
        raise ValueError(f"{wrapper}'s exclude={exclude!r} leaves it no parameter to act on.")
    return [p for p in params if p in kept]


def _matches(selector: Any, params: list[Parameter], where: str) -> set[Parameter]:
    if isinstance(selector, tuple):
        return set().union(*(_matches(each, params, where) for each in selector))
    if isinstance(selector, str):
        # A name such as "W[0]" does not match itself as a glob.
        found = {p for p in params if p.name == selector or fnmatchcase(p.name or "", selector)}
    elif isinstance(selector, Variable):
        found = {p for p in params if p.variable is selector}
    else:
        found = {p for p in params if selector(p.variable)}
    if not found:
        labels = ", ".join(p.label for p in params)
        raise ValueError(
            f"{where}={selector!r} matches no parameter. The parameters are: {labels}."
        )
    return found
