"""Every registered rule and wrapper, ready to run."""

import optrules
from optrules.core.definition import RULES_AND_WRAPPERS

REQUIRED = {"max_norm": {"limit": 1.5}}
DEFINITIONS = list(RULES_AND_WRAPPERS.values())


def build(definition, **options):
    public = getattr(optrules, definition.name)
    options = REQUIRED.get(definition.name, {}) | options
    return public(**options) if definition.role == "rule" else public(optrules.adam, **options)
