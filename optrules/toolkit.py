"""All that a rule, a wrapper or a schedule needs. The built-in ones import nothing else.

docs/writing-rules.md teaches it.
"""

from optrules.calling.decorators import rule, wrapper
from optrules.calling.rules import Rule
from optrules.calling.solver import SolverState, count_failure, solver
from optrules.defining.definition import Declarations
from optrules.defining.kinds import (
    AnyFunction,
    AtLeastOne,
    Axis,
    Count,
    Fraction,
    Kind,
    Limit,
    NonNegative,
    Number,
    NumberOrArray,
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
from optrules.defining.presets import preset
from optrules.defining.schedule import Boundaries, Part, Parts, schedule
from optrules.graph import Tensor
from optrules.graph.array_functions import product, with_arrays
from optrules.graph.averages import descent, root, total_weight, with_momentum
from optrules.graph.checks import is_finite, require
from optrules.graph.noise import new_key, normal
from optrules.graph.norms import Norm, norm, normalized, peak, scale_to, shrink_to, slice_axes
from optrules.graph.occasional import only_when
from optrules.graph.precision import settle
from optrules.graph.repeating import repeated
from optrules.rows.mixing import require_whole
from optrules.runs.editing import edit_state
from optrules.state.access import State, count_to
from optrules.state.bfloat16_codec import Bfloat16
from optrules.state.block_codec import EightBits
from optrules.state.codecs import Codec
from optrules.state.roles import Average, Metric
from optrules.state.slots import conformed
from optrules.tracing.inner import Inner, Steps
from optrules.tracing.objective import Objective

__all__ = [
    "AnyFunction",
    "AtLeastOne",
    "Average",
    "Axis",
    "Bfloat16",
    "Boundaries",
    "Codec",
    "Count",
    "Declarations",
    "EightBits",
    "Fraction",
    "Inner",
    "Kind",
    "Limit",
    "Metric",
    "NonNegative",
    "Norm",
    "Number",
    "NumberOrArray",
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
    "SolverState",
    "State",
    "Steps",
    "Tables",
    "Tensor",
    "conformed",
    "count_failure",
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
    "solver",
    "total_weight",
    "with_arrays",
    "with_momentum",
    "wrapper",
]
