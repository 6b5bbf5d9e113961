"""Names as users type them."""

from collections.abc import Iterable
from difflib import get_close_matches

# Configs accept these. Python calls only point to the full name.
SHORT_NAMES = {"lr": "learning_rate", "eps": "epsilon"}


def canonical(name: str) -> str:
    """Letter case, "-" and "_" do not matter in names that come from text."""
    return name.strip().lower().replace("-", "").replace("_", "")


def suggestion(wrong: object, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name, and one with all of them."""
    names = {canonical(name): name for name in sorted(valid)}
    nearest = get_close_matches(canonical(SHORT_NAMES.get(str(wrong), str(wrong))), names, n=1)
    guess = f"Did you mean {names[nearest[0]]!r}? " if nearest else ""
    return guess + (
        f"The choices are: {', '.join(names.values())}." if names else "There are none."
    )
