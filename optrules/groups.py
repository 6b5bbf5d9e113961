"""Parameter groups: the one place where a stack branches."""

from collections.abc import Mapping
from typing import Annotated, Any

from optrules.calling.rules import Rule, is_rule
from optrules.defining.definition import AnyRule, Definition
from optrules.defining.kinds import CleanSelector, Kind, Pairs, Selection
from optrules.defining.presets import as_rule


class Member(Kind):
    holds_rules = True

    def clean(self, value: object, where: str) -> AnyRule:
        if not is_rule(rule := as_rule(value)):
            raise TypeError(f"{where} must be a rule, such as adam or clip(adam), not {rule!r}.")
        return rule


class Groups(Pairs):
    wanted = "from selectors to rules"
    holds_rules = True

    def clean_pair(self, key: object, item: object, where: str) -> tuple[CleanSelector, AnyRule]:
        selector = Selection().clean(key, f"Each key of {where}")
        return selector, Member().clean(item, f"partition's rule for {key!r}")


def partition(
    groups: Annotated[Mapping[Any, AnyRule], Groups()],
    default: Annotated[AnyRule | None, Member()] = None,
) -> Rule[...]:
    """Give each parameter the first rule whose selector matches it, or else `default`.

    A selector is a glob on names, a variable, a predicate or a tuple of those. Wrappers around the
    partition span all its groups. Each group has its own step count.
    """
    return Rule(_PARTITION, _PARTITION.bind((groups, default), {}))


_PARTITION = Definition(partition, "partition")
