"""Keys that stand beside a rule's block in a file. Each that concerns it is used or refused."""

import re
import warnings
from collections.abc import Iterator, Mapping

from optrules.calling.rules import Rule
from optrules.config import dialects, foreign
from optrules.config.foreign import Block, ConfigMapping, plain
from optrules.config.reading import from_config_at
from optrules.defining.definition import RULES_AND_WRAPPERS
from optrules.defining.spelling import SHORT_NAMES, canonical

# Both patterns are for whole keys, in lower case and without "-" and "_".
_OPTION = re.compile(
    r"(base|init|initial|peak|max|min|optim|optimizer)?(lr|learningrate)|wd|weightdecay(rate)?|wrappers?"
    r"|betas|beta[12]|epsilon|adam(betas|beta[12]|eps|epsilon)|momentum|nesterov|amsgrad|maximize"
    r"|l[12]|(param)?groups|paramwisecfg|optim(izer)?(args|kwargs|params|options)"
)
# What another library's training loop would do around the optimizer.
_LOOP_SETTING = re.compile(
    r"(lr|learningrate|param)?(schedul|warmup).*|numwarmup.*|(lr|layer|ema)decay.*|optimizerconfig"
    r"|(max)?grad(ient)?(norm|clip.*)|(global)?clip(grad.*|norm|value)?|maxnorm"
    r"|(num|grad|gradient)?accum.*|(use)?ema"
)
# Wrappers' names that a training file more often uses for its data, its logger or its cluster.
_ABOUT_OTHER_THINGS = {"normalize", "project", "partition", "box", "dataparallel"}
_LOOP_SECTIONS = ("train", "trainer", "training", "trainingargs")


def rule_among(config: object, keys: list[str], around: ConfigMapping, chosen: bool) -> Rule[...]:
    """`keys` lead to `config`. It is `chosen` if the user gave them."""
    if not keys:
        return from_config_at(config, keys)
    if isinstance(config, str) and canonical(keys[-1]) == "optim":
        foreign.refuse_trainer_arguments({**around, "optim": config})
    rule = from_config_at(config, keys)
    if is_foreign := foreign.is_foreign(config):
        beside = Block(around, "The file")
        for wrapper in reversed(_wrappers_in_file(Block(config, keys[-1]), beside)):
            rule = from_config_at(wrapper | {"rule": rule}, [])
        around = beside.rest()
    if not (lost := _lost(rule, config, around)):
        return rule
    names, place = ", ".join(lost), ".".join(keys)
    if not all(_LOOP_SETTING.fullmatch(canonical(key)) for key in lost):
        raise ValueError(
            f"{names} should be under the key {place!r}, with the rule's name, not beside it. "
            "For a key that your own code reads, give from_config the block alone."
        )
    problem = f"optrules does not read {names}, beside {place}."
    if is_foreign and chosen:
        warnings.warn(f"{problem} The rule is built without that.", stacklevel=3)
        return rule
    alone = f"pass key={place!r}" if is_foreign else "give from_config the block alone"
    raise ValueError(
        f"{problem} Write its schedules and wrappers under {place!r} instead. If your own code "
        f"reads those keys, {alone}."
    )


def _wrappers_in_file(block: Block, beside: Block) -> list[dict[str, object]]:
    """Take from `beside` the keys that the block's own library reads there."""
    if "_component_" in block:
        return foreign.wrappers_from(beside, dialects.TORCHTUNE_FILE, "torchtune")
    if "type" not in block or "params" not in block:
        return []
    sizes = [plain(beside.get(x)) for x in ("train_batch_size", "train_micro_batch_size_per_gpu")]
    if all(sizes) and sizes[0] != sizes[1] and not beside.get("gradient_accumulation_steps"):
        raise ValueError(
            "DeepSpeed accumulates train_batch_size / (train_micro_batch_size_per_gpu * ranks) "
            "batches, and the file does not give the ranks. Add gradient_accumulation_steps."
        )
    beside.set_default("gradient_clipping", 1.0)
    return foreign.wrappers_from(beside, dialects.DEEPSPEED_FILE, "DeepSpeed")


def _lost(rule: Rule[...], config: object, around: ConfigMapping) -> list[str]:
    """The keys beside the block that ask for something that the rule does not do."""
    base, nearby = rule.layers[-1], list(around.items())
    for section in (x for key, x in around.items() if canonical(str(key)) in _LOOP_SECTIONS):
        if isinstance(section, Mapping) and "optimizer" not in section:
            nearby += section.items()
    options = {_word(name): value for name, value in base.options.items()}
    held = [*options.items(), *_settings(config)]

    def is_lost(key: str, value: object) -> bool:
        word = _word(key)
        is_known = word in options or word in _wrapper_names()
        if not (is_known or _OPTION.fullmatch(word) or _LOOP_SETTING.fullmatch(word)):
            return False
        if value is None or (word, value) in held:
            return False
        is_off = not value or (value == 1 and "accum" in word)
        return not is_off or any(word == name and x for name, x in held)

    return [str(key) for key, value in nearby if is_lost(str(key), plain(value))]


def _wrapper_names() -> set[str]:
    return {
        name for name, x in RULES_AND_WRAPPERS.items() if x.role != "rule"
    } - _ABOUT_OTHER_THINGS


def _settings(config: object) -> Iterator[tuple[str, object]]:
    """The keys and values that are written in the block, at any depth."""
    if isinstance(config, Mapping):
        for key, value in config.items():
            yield _word(str(key)), plain(value)
            yield from _settings(value)


def _word(key: str) -> str:
    return canonical(SHORT_NAMES.get(canonical(key), key))
