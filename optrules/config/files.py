"""Reads a rule's config from a YAML, TOML or JSON file."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from optrules.calling.rules import MAX_DEPTH, Rule
from optrules.config.foreign import ConfigMapping
from optrules.config.neighbours import rule_among
from optrules.defining.spelling import canonical, suggestion

MAX_BYTES = 256 * 1024
MAX_YAML_NODES = 100_000
_USUAL_KEYS = ("optim_wrapper", "optimizer")
_TAG = "tag:yaml.org,2002:"


def load_config(path: str | os.PathLike[str], key: str | None = None) -> Rule[...]:
    """Build the rule that a .yaml, .yml, .toml or .json file describes.

    `key` says where in a larger file it is, with dots between levels. Without one, it is under the
    key "optim_wrapper" or "optimizer" if the file has one, or else it is the whole file.
    """
    if not isinstance(key, str | None):
        raise TypeError(f"key must be text such as 'train.optimizer', not {key!r}.")
    path = Path(path)
    try:
        config, keys, around = _under(_parse(path), key)
        return rule_among(config, keys, around, chosen=key is not None)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from None
    except RecursionError:
        raise ValueError(f"{path}: It is nested too deeply.") from None


def _parse(path: Path) -> object:
    parsers = {".yaml": _yaml, ".yml": _yaml, ".toml": _toml, ".json": _json}
    if path.suffix.lower() not in parsers:
        raise ValueError(f"The name of a config file must end in one of: {', '.join(parsers)}.")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"A config file can have at most {MAX_BYTES:,} bytes.")
    try:
        return parsers[path.suffix.lower()](data)
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise ValueError(f"It is not UTF-8 text, so save it as that ({error.reason}).") from None


def _toml(data: bytes) -> object:
    text = data.decode("utf-8-sig")
    # tomllib's time grows with the square of a dotted key's depth.
    if any(piece.count(".") > 1000 for piece in re.split(r"[=,\n]", text)):
        raise RecursionError
    return tomllib.loads(text)


def _json(data: bytes) -> object:
    def mapping(pairs: list[tuple[str, object]]) -> dict[str, object]:
        result: dict[str, object] = {}
        for name, value in pairs:
            if result.setdefault(name, value) is not value and result[name] != value:
                raise ValueError(f"The key {name!r} is given twice. Keep one.")
        return result

    try:
        return json.loads(data, object_pairs_hook=mapping)
    except json.JSONDecodeError as error:
        comment = error.doc[error.pos :].startswith(("//", "/*", "#"))
        raise ValueError(
            f"{error}." + " JSON has no comments: use YAML or TOML." * comment
        ) from None


class _Loader(yaml.SafeLoader):
    """Another tool's tag, which may stand elsewhere in the file, is read as its node."""

    def fetch_flow_collection_start(self, token_class: type[yaml.Token]) -> None:
        if self.flow_level > 4 * MAX_DEPTH:  # The scanner slows with the square of the depth.
            raise RecursionError
        super().fetch_flow_collection_start(token_class)


_Loader.add_constructor(None, lambda loader, node: node)
_Loader.add_constructor(f"{_TAG}python/tuple", _Loader.yaml_constructors[f"{_TAG}seq"])
# YAML would read 010 as 8. As text, it is read as configs read any number.
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: _whole(node.value))


def _whole(text: str) -> int | str:
    return int(text.replace("_", "")) if text.lstrip("+-").replace("_", "").isdecimal() else text


def _yaml(data: bytes) -> object:
    loader = _Loader(data)
    root = loader.get_single_node()
    pending, count = [(root, 1)], 0
    while pending:  # Each alias counts in full, before merging them can take any time.
        node, depth = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            count += len(node.value)
            if count > MAX_YAML_NODES or depth > 4 * MAX_DEPTH:
                raise ValueError(
                    f"With its aliases, a YAML file can have {MAX_YAML_NODES:,} entries, "
                    f"nested {4 * MAX_DEPTH} deep."
                )
            pending += [(child, depth + 1) for child in _children(node)]
    try:
        return root and loader.construct_document(root)
    except (LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"A value does not fit its !! tag: {error!r}.") from None


def _children(node: yaml.CollectionNode) -> list[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        return node.value
    seen: dict[str, yaml.Node] = {}
    for key, value in node.value:
        named = isinstance(key.value, str) and key.value != "<<"
        if named and _differ(seen.setdefault(key.value, value), value):
            line = key.start_mark.line + 1
            raise ValueError(f"The key {key.value!r} is given twice (line {line}). Keep one.")
    return [child for pair in node.value for child in pair]


def _differ(first: yaml.Node, second: yaml.Node) -> bool:
    return first is not second and yaml.serialize(first) != yaml.serialize(second)


def _under(config: Any, key: str | None) -> tuple[object, list[str], ConfigMapping]:
    """The block, the keys that lead to it, and the other keys at its level."""
    if config is None or config == {}:
        raise ValueError("The file is empty.")
    names = list(config) if isinstance(config, Mapping) else []
    if key is None:
        present = [canonical(str(x)) for x in names]
        key = next((x for x in _USUAL_KEYS if canonical(x) in present), "")
    keys: list[str] = []
    around = {}
    for part in [key] if key in names else filter(None, key.split(".")):
        names = list(config) if isinstance(config, Mapping) else []
        found = (
            [part] if part in names else [x for x in names if canonical(str(x)) == canonical(part)]
        )
        if len(found) != 1:
            where = f" under {'.'.join(keys)}" if keys else ""
            fault = "more than one" if found else "no"
            raise ValueError(
                f"There is {fault} key {part!r}{where}. {suggestion(part, map(str, names))}"
            )
        around = {name: value for name, value in config.items() if name != found[0]}
        config = config[found[0]]
        keys.append(str(found[0]))
    return config, keys, around
