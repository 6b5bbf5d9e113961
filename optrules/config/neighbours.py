"""Keys that stand beside a rule's block in a file, and that would otherwise be lost."""

import warnings
from collections.abc import Mapping
from typing import Any

from optrules.config import foreign, libraries
from optrules.config.reading import from_config_at
from optrules.core.rules import Rule
from optrules.core.spelling import SHORT_NAMES, canonical

_CLIPPING = ["max_grad_norm", "gradient_clipping", "gradient_clip_val", "grad_clip", "clip_grad"]
_BESIDE_A_NAME = [*SHORT_NAMES, "betas", "wrappers", "weight_decay", "momentum", *_CLIPPING]
_BESIDE_A_BLOCK = ["scheduler", "lr_scheduler", "param_scheduler", "optimizer_config", *_CLIPPING]
_BESIDE_A_BLOCK += ["accumulate_grad_batches", "gradient_accumulation_steps"]


def rule_among(config: Any, keys: list[str], around: Mapping[Any, Any], chosen: bool) -> Rule[...]:
    """`keys` lead to `config`. It is `chosen` if the user gave them."""
    if keys and isinstance(config, str):
        if canonical(keys[-1]) == "optim":
            foreign.refuse_trainer_arguments({**around, "optim": config})
        rule = from_config_at(config, keys)
        _refuse_options_beside(rule, keys[-1], around)
        return rule
    rule = from_config_at(config, keys)
    if not foreign.is_foreign(config):
        return rule
    if "type" in config and "params" in config:
        block = foreign.Block(around, "The file")
        wrappers = foreign.wrappers_from(block, libraries.DEEPSPEED_FILE, "DeepSpeed")
        for wrapper in reversed(wrappers):
            rule = from_config_at(wrapper | {"rule": rule}, [])
        around = block.rest()
    trainer = around.get("trainer")  # Lightning's.
    nearby = {**around, **(trainer if isinstance(trainer, Mapping) else {})}
    if unread := [key for key in _among(nearby, _BESIDE_A_BLOCK) if not _does_nothing(nearby, key)]:
        problem = f"optrules does not read {', '.join(unread)}, beside {'.'.join(keys)}."
        if not chosen:
            raise ValueError(
                f"{problem} Use its schedules and wrappers instead, or pass key={keys[0]!r} to "
                "read the block alone."
            )
        warnings.warn(f"{problem} The rule is built without that.", stacklevel=3)
    return rule


def _refuse_options_beside(rule: Rule[...], key: str, around: Mapping[Any, Any]) -> None:
    """In `optimizer: adam` with `lr: 0.1` on the next line, the rate would be lost."""
    base = rule._layers[-1]
    held = {canonical(name): value for name, value in base._options.items()}

    def is_held(name: str) -> bool:
        option = canonical(SHORT_NAMES.get(canonical(name), name))
        return held.get(option) == foreign.plain(around[name])

    beside = _among(around, [*base._definition.kinds, *_BESIDE_A_NAME])
    if lost := [x for x in beside if not is_held(x)]:
        raise ValueError(
            f"{', '.join(lost)} should be under the key {key!r}, with the rule's name, not beside "
            f"it. Write {key}: {{name: {base.__name__}, {lost[0]}: {around[lost[0]]}}}."
        )


def _among(around: Mapping[Any, Any], names: list[str]) -> list[str]:
    wanted = set(map(canonical, names))
    return [key for key in around if isinstance(key, str) and canonical(key) in wanted]


def _does_nothing(around: Mapping[Any, Any], key: str) -> bool:
    return not around[key] or (around[key] == 1 and "accumul" in canonical(key))
