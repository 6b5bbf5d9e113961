"""`gpu.source`."""

from typing import Any

from optrules.arrays import parameters
from optrules.arrays.standalone import printable, standalone
from optrules.core.rules import Rule
from optrules.core.stack import resolve
from optrules.core.stand_ins import sample_parameters
from optrules.gpu.grid import lay_out
from optrules.plan.variants import with_fault


def source(rule: Rule[Any], dtype: Any = "float32", *, params: Any = None) -> str:
    """The CUDA C++ that runs `rule`. It needs no GPU.

    The text holds no sizes or hyperparameters. It is for a small model of matrices in
    `dtype`, or else for `params`, given as to `Optimizer`.
    """
    rule = printable(rule)
    found, _ = parameters.read(sample_parameters(rule, dtype) if params is None else params)
    return lay_out(with_fault(standalone(resolve(rule, found), found).flow), {}).source
