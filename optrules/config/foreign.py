"""Recognizes other libraries' optimizer blocks, and rewrites them as optrules' own mappings."""

import json
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from optrules.config import dialects
from optrules.config.dialects import Meaning, Only, Option, Switch, Table, Wrap
from optrules.config.expression import WORDS
from optrules.defining.definition import RULES_AND_WRAPPERS
from optrules.defining.kinds import Flag, Kind, Numeric
from optrules.defining.spelling import SHORT_NAMES, canonical, suggestion

# A mapping as a file gave it. In YAML, a key too can be of any type.
ConfigMapping = Mapping[Any, Any]

# Hydra's and mmengine's own settings.
SETTINGS = ("_partial_", "_convert_", "_recursive_", "_scope_", "_delete_")
_PACKAGES = {
    r"torch\.optim\.": ("torch", dialects.TORCH),
    r"((tf|tensorflow)\.)?keras\.optimizers\.": ("Keras", dialects.KERAS),
}
_OURS = r"optrules\.(schedules\.|distributed\.)?"
_ONLY_IN_TRAINER = ("lr_scheduler_type", "adam_beta1", "per_device_train_batch_size")


class Block:
    """A mapping from which keys are taken one by one, however they are spelled."""

    def __init__(self, mapping: object, where: str) -> None:
        if not isinstance(mapping, Mapping):
            raise TypeError(f"{where} must be a mapping, not {mapping!r}.")
        self.left: dict[str, tuple[object, Any]] = {}
        for key in (x for x in mapping if x not in SETTINGS):
            first, value = self.left.setdefault(canonical(str(key)), (key, mapping[key]))
            if first is not key and value != mapping[key]:
                raise ValueError(f"{first!r} is given twice, the second time as {key!r}. Keep one.")

    def __contains__(self, key: str) -> bool:
        return canonical(key) in self.left

    def get(self, key: str, default: object = None) -> Any:
        return self.left.get(canonical(key), (key, default))[1]

    def take(self, key: str, default: object = None) -> Any:
        return self.left.pop(canonical(key), (key, default))[1]

    def set_default(self, key: str, value: object) -> None:
        self.left.setdefault(canonical(key), (key, value))

    def rest(self) -> ConfigMapping:
        return dict(self.left.values())

    def finish(self, owner: str, known: Collection[str] = ()) -> None:
        if self.left:
            keys = [str(key) for key in self.rest()]
            hint = suggestion(keys[0], known) if known else "Remove it, or write optrules' form."
            raise ValueError(f"optrules has no counterpart of {owner}'s {', '.join(keys)}. {hint}")


def is_foreign(config: object) -> bool:
    if not isinstance(config, Mapping) or any(canonical(str(key)) == "name" for key in config):
        return False
    path = config.get("_target_")
    return not (isinstance(path, str) and _our_name(path))


def translated(config: ConfigMapping) -> dict[str, Any]:
    """A mapping that has no "name", with one."""
    block = Block(config, "A config")
    for key in ("_target_", "_component_"):  # Hydra's and torchtune's.
        if isinstance(config.get(key), str):
            return _by_path(block.take(key), block)
    if isinstance(block.get("class_path"), str):
        path, options = block.take("class_path"), block.take("init_args") or {}
        block.finish("Lightning")
        path = path if "." in path else f"torch.optim.{path}"
        return _by_path(path, Block(options, "init_args"))
    if isinstance(block.get("class_name"), str):
        name, options = block.take("class_name"), block.take("config") or {}
        for key in ("module", "registered_name", "build_config", "shared_object_id"):
            block.take(key)
        block.finish("Keras")
        return _by_table("Keras", dialects.KERAS, name.split(">")[-1], Block(options, "config"))
    if _is_optim_wrapper(block):
        return _optim_wrapper(block)
    if isinstance(block.get("type"), str):
        return _by_type(block.take("type"), block)
    refuse_trainer_arguments(config)
    raise ValueError(_needs_a_name(block))


def wrappers_from(block: Block, keys: Mapping[str, Meaning], owner: str) -> list[dict[str, object]]:
    """Take the keys that are not the rule's own options, and return the wrappers they ask for."""
    found: list[dict[str, object]] = []
    for key, meaning in keys.items():
        if isinstance(meaning, Option):
            continue
        value = plain(block.take(key))
        if isinstance(meaning, Wrap) and value not in (None, 0, meaning.neutral):
            if meaning.if_true is not None and Flag().clean(value, f"{owner}'s {key}"):
                value = meaning.if_true
            found.append({"name": meaning.wrapper, meaning.option: value})
        elif isinstance(meaning, Only) and Kind().clean(value, key) not in (None, meaning.value):
            raise ValueError(
                f"optrules has no counterpart of {owner}'s {key}={value!r}. "
                f"It can only be {meaning.value!r}."
            )
    return found


def refuse_trainer_arguments(config: ConfigMapping) -> None:
    """Hugging Face's Trainer also needs the number of steps and the model, so they are not read."""
    block = Block({key: config[key] for key in config if isinstance(key, str)}, "A config")
    optim = block.get("optim")
    named = isinstance(optim, str) and re.match(r"(paged_)?adamw_[a-z]", optim.lower())
    if not named and ("optimizer" in block or not any(key in block for key in _ONLY_IN_TRAINER)):
        return
    defaults = {"learning_rate": 5e-5, "weight_decay": 0.0}
    written = {"name": "adamw" if named else optim or "adamw"}
    written |= {key: plain(block.get(key, x)) for key, x in defaults.items()}
    renamed = [x for x in ("beta1", "beta2", "epsilon") if f"adam_{x}" in block]
    written |= {x: plain(block.get(f"adam_{x}")) for x in renamed}
    block.set_default("max_grad_norm", 1.0)
    written["wrappers"] = wrappers_from(block, dialects.TRAINER_FILE, "Trainer")
    raise ValueError(
        "These are Hugging Face's TrainingArguments, which optrules does not read. Write:\n"
        f"optimizer: {json.dumps(written, default=str)}\n"
        "Trainer also lowers the rate to 0, as learning_rate: linear(RATE, 0, STEPS) would, and "
        "spares biases and norms, as the weight_decay wrapper's exclude would."
    )


def _our_name(path: str) -> str | None:
    name = re.sub(f"^{_OURS}", "", path)
    return None if "." in name else name


def _by_path(path: str, options: Block) -> dict[str, object]:
    if name := _our_name(path):
        return {"name": name, **options.rest()}
    for package, (library, tables) in _PACKAGES.items():
        if re.match(package, path):
            return _by_table(library, tables, path.rpartition(".")[2], options)
    raise ValueError(
        f"optrules reads the classes of torch.optim and of Keras, but not {path!r}. "
        + _block_to_write(path.rpartition(".")[2], options.rest())
    )


def _by_type(name: str, block: Block) -> dict[str, object]:
    if "params" in block:
        options = Block(block.take("params") or {}, "params")
        block.take("legacy_fusion")
        block.finish("DeepSpeed")
        return _by_table("DeepSpeed", dialects.DEEPSPEED, name, options)
    if not block.left and canonical(name) == "adamw":
        raise ValueError(
            "AdamW's weight decay is 0.01 in mmengine and 0 in DeepSpeed, and this may be either. "
            "Add weight_decay."
        )
    return _by_table("torch", dialects.TORCH, name, block)


def _is_optim_wrapper(block: Block) -> bool:
    typed = isinstance(inner := block.get("optimizer"), Mapping) and "type" in inner
    wrapping = ("type", "clip_grad", "accumulative_counts", "paramwise_cfg")
    return typed and (len(block.left) == 1 or any(key in block for key in wrapping))


def _optim_wrapper(block: Block) -> dict[str, object]:
    if (kind := block.take("type", "OptimWrapper")) not in ("OptimWrapper", "AmpOptimWrapper"):
        raise ValueError(f"optrules has no counterpart of mmengine's {kind}.")
    result = translated(block.take("optimizer"))
    outer = wrappers_from(block, dialects.MMENGINE_WRAPPER, "mmengine")
    if given := block.take("clip_grad"):
        clip = Block(given, "clip_grad")
        if (kind := clip.take("type", "norm")) not in tuple(dialects.MMENGINE_CLIPS):
            raise ValueError(f"clip_grad's type must be 'norm' or 'value', not {kind!r}.")
        outer += wrappers_from(clip, dialects.MMENGINE_CLIPS[kind], "clip_grad")
        clip.finish("clip_grad", dialects.MMENGINE_CLIPS[kind])
    block.finish("mmengine")
    return result | {"wrappers": outer + result["wrappers"]}


def _by_table(library: str, tables: dict[str, Table], name: str, block: Block) -> dict[str, object]:
    known = {canonical(each): each for each in tables}
    if canonical(name) not in known:
        raise ValueError(
            f"optrules does not read {library}'s {name!r}. {suggestion(name, tables)} "
            + _block_to_write(name, block.rest())
        )
    owner = f"{library} {known[canonical(name)]}"
    table = _switched(tables[known[canonical(name)]], block, owner)
    options = dict(table.fixed)
    for key, meaning in table.keys.items():
        if isinstance(meaning, Option):
            for option, value in _options(key, meaning, block.take(key, meaning.default)):
                both: tuple[Any, ...] = (options.get(option), value)
                options[option] = sum(both) if all(type(x) in (int, float) for x in both) else value
    wrappers = wrappers_from(block, table.keys, owner)
    block.finish(owner, table.keys)
    return {"name": table.rule, **options, "wrappers": wrappers}


def _switched(table: Table, block: Block, owner: str) -> Table:
    for key, meaning in table.keys.items():
        value = plain(block.get(key))
        if not isinstance(meaning, Switch) or value is None:
            continue
        if Flag().clean(value, f"{owner}'s {key}") is meaning.value:
            return _switched(meaning.table, block, owner)
    return table


def _options(key: str, meaning: Option, value: object) -> list[tuple[str, object]]:
    if isinstance(value, Mapping) and is_foreign(value):
        raise ValueError(
            f"{key} is another library's schedule, which optrules does not read. Write one of its "
            'own there, such as {"name": "cosine", "peak": 0.001, "steps": 1000}.'
        )
    if isinstance(meaning.name, str):
        return [(meaning.name, meaning.value(key, plain(value)))]
    return list(zip(meaning.name, pair(value, key), strict=True))


def pair(given: Any, key: str) -> list[object]:
    items = given.strip("()[] ").split(",") if isinstance(given, str) else given
    if isinstance(items, Mapping | bytes) or not hasattr(items, "__len__") or len(items) != 2:
        raise ValueError(f"{key} must be a pair such as [0.9, 0.999], not {given!r}.")
    return list(items)


def plain(value: object) -> Any:
    """A number, a boolean or null that came as text."""
    if not isinstance(value, str):
        return value
    return WORDS.get(canonical(value), Numeric().from_text(value))


def _needs_a_name(block: Block) -> str:
    given = dict(block.rest())
    problem = f"A config mapping needs one 'name' with text, but has keys {list(given)}."
    if "optimizer" in block:
        return f"{problem} Pass only what is under 'optimizer', with all its options there."
    typos = get_close_matches("name", map(str, given), 1)
    typos = typos or get_close_matches("optimizer", map(str, given), 1, cutoff=0.8)
    rules = [key for key, x in given.items() if canonical(str(x)) in RULES_AND_WRAPPERS]
    name = str(given.pop(rules[0])) if rules else ""
    hints = [f"Is {typo!r} misspelled?" for typo in typos]
    return " ".join([problem, *hints, _block_to_write(name, given)])


def _block_to_write(name: str, options: ConfigMapping) -> str:
    """A block with the nearest rule, and with those of the options that it has."""
    definition = RULES_AND_WRAPPERS.get(canonical(name)) or RULES_AND_WRAPPERS["adam"]
    known = {canonical(x) for x in (*definition.kinds, *SHORT_NAMES, "betas")}
    kept = {str(key): x for key, x in options.items() if canonical(str(key)) in known}
    written = json.dumps({"name": definition.name, **(kept or {"lr": 0.001})}, default=str)
    left = [str(key) for key in options if str(key) not in kept]
    return f"Write a block such as {written}" + (
        f", which lacks {', '.join(left)}." if left else "."
    )
