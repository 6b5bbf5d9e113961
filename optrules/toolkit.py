"""All that a rule, a wrapper or a schedule needs. The built-in ones import nothing else.

docs/writing-rules.md teaches it.
"""

from optrules.core.counting import count_to
from optrules.core.decorators import rule, wrapper
from optrules.core.definition import Declarations
from optrules.core.inner import Inner, Steps
from optrules.core.kinds import (
    AnyFunction,
    AtLeastOne,
    Axis,
    Count,
    Fraction,
    Kind,
    Limit,
    NonNegative,
    Number,
    Numeric,
    PerParameter,
    Positive,
    PositiveCount,
    PositiveInt,
    Rate,
    Seed,
    Selector,
    Share,
    Tables,
)
from optrules.core.objective import Objective
from optrules.core.presets import preset
from optrules.core.roles import Average, Metric
from optrules.core.row_mixing import require_whole
from optrules.core.rules import Rule
from optrules.core.schedule import Boundaries, Part, Parts, schedule
from optrules.core.state import State, conformed
from optrules.graph import Tensor
from optrules.graph.array_functions import product, with_arrays
from optrules.graph.averages import descent, root, total_weight, with_momentum
from optrules.graph.checks import is_finite, require
from optrules.graph.noise import new_key, normal
from optrules.graph.norms import Norm, norm, normalized, peak, scale_to, shrink_to, slice_axes
from optrules.graph.occasional import only_when
from optrules.graph.precision import settle
from optrules.graph.repeating import repeated
from optrules.runs.editing import edit_state

__all__ = [
    "AnyFunction",
    "AtLeastOne",
    "Average",
    "Axis",
    "Boundaries",
    "Count",
    "Declarations",
    "Fraction",
    "Inner",
    "Kind",
    "Limit",
    "Metric",
    "NonNegative",
    "Norm",
    "Number",
    "Numeric",
    "Objective",
    "Part",
    "Parts",
    "PerParameter",
    "Positive",
    "PositiveCount",
    "PositiveInt",
    "Rate",
    "Rule",
    "Seed",
    "Selector",
    "Share",
    "State",
    "Steps",
    "Tables",
    "Tensor",
    "conformed",
    "count_to",
    "descent",
    "edit_state",
    "is_finite",
    "new_key",
    "norm",
    "normal",
    "normalized",
    "only_when",
    "peak",
    "preset",
    "product",
    "repeated",
    "require",
    "require_whole",
    "root",
    "rule",
    "scale_to",
    "schedule",
    "settle",
    "shrink_to",
    "slice_axes",
    "total_weight",
    "with_arrays",
    "with_momentum",
    "wrapper",
]
