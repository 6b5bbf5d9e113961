"""Parses text such as `clip(adam(lr=1e-3), 5)` into data. Nothing in it is ever evaluated."""

import ast
import math
import re
import warnings
from typing import NamedTuple

from optrules.calling.rules import MAX_DEPTH

MAX_LENGTH = 10_000
WORDS = {"true": True, "false": False, "none": None, "null": None}


class Call(NamedTuple):
    name: str
    args: tuple[object, ...] = ()
    options: tuple[tuple[object, object], ...] = ()


def parse(text: str) -> Call:
    """A `Call`, whose arguments are numbers, text, lists and more calls. A bare word is text.

    A dict becomes a list of pairs.
    """
    if len(text) > MAX_LENGTH:
        raise ValueError(f"A config expression can have {MAX_LENGTH} characters, not {len(text)}.")
    text = text.removeprefix("\ufeff").strip()
    if re.fullmatch(r"[\w-]+", text):
        return Call(text)
    # Outside quotes, a hyphen between letters can only be part of a name.
    source = re.sub(
        r"""('[^']*'|"[^"]*")|(?<=[a-zA-Z])-(?=[a-zA-Z])""", lambda m: m[1] or "_", text
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval").body
        result = _value(tree, 0)
    except (SyntaxError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it is nested too deeply"
        raise ValueError(f"Cannot read the config {text[:200]!r}: {reason}.") from None
    if not isinstance(result, Call | str):
        raise ValueError(f"The config {text[:200]!r} is not a name or a call, like adam(lr=1e-3).")
    return result if isinstance(result, Call) else Call(result)


def _value(node: ast.expr, depth: int) -> object:
    if depth > 2 * MAX_DEPTH:
        raise RecursionError
    match node:
        case ast.Constant(value=bool() | int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Constant(int() | float() as size)):
            return -size if isinstance(node.op, ast.USub) else size
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id=word)) if word.lower() == "inf":
            return -math.inf
        case ast.Name(id=word):
            return WORDS.get(word.lower(), word)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, depth + 1) for item in items]
        case ast.Dict(keys=keys, values=values) if all(keys):
            pairs = zip(filter(None, keys), values, strict=True)
            return [[_value(key, depth + 1), _value(item, depth + 1)] for key, item in pairs]
        case ast.Call(func=ast.Name(id=name)) if all(keyword.arg for keyword in node.keywords):
            options = tuple(
                (keyword.arg, _value(keyword.value, depth + 1)) for keyword in node.keywords
            )
            return Call(name, tuple(_value(arg, depth + 1) for arg in node.args), options)
    raise SyntaxError(
        f"{ast.unparse(node)[:80]} is not allowed. "
        "Use only names, calls, numbers, text, lists and dicts"
    )
