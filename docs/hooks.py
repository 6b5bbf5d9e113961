"""Builds the reference from the code. It is both a MkDocs hook and a Griffe extension."""

import inspect
import re
from importlib import import_module
from typing import Any

import griffe

import optrules


def public() -> dict[str, Any]:
    """Every public function and class, by the path at which it is defined."""
    values = [getattr(optrules, name) for name in optrules.__all__]
    values += [getattr(x, name) for x in values if inspect.ismodule(x) for name in x.__all__]
    ours = [x for x in values if getattr(x, "__module__", "").startswith("optrules")]
    return {f"{x.__module__}.{x.__name__}": x for x in ours}


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Expand `<!-- reference: sgd rules -->` to all that those modules and folders define."""

    def entries(marker: re.Match[str]) -> str:
        paths = sorted(public())
        chosen = [
            x
            for name in marker[1].split()
            for x in paths
            if f"{x}.".startswith(f"optrules.{name}.")
        ]
        return "\n".join(f"::: {path}\n" for path in chosen)

    return re.sub(r"<!-- reference: (.*?) -->", entries, markdown, flags=re.DOTALL)


class AsCalled(griffe.Extension):
    """Shows a rule's signature as users call it, and not as its mathematics is written."""

    def on_function(self, *, func: Any, **_: Any) -> None:
        if func.parent.is_module and func.decorators and func.path in public():
            value = getattr(import_module(func.parent.path), func.name)
            func.parameters = griffe.Parameters(
                *(
                    griffe.Parameter(
                        x.name,
                        kind=griffe.ParameterKind[x.kind.name.lower()],
                        default=None if x.default is x.empty else repr(x.default),
                    )
                    for x in inspect.signature(value).parameters.values()
                )
            )
