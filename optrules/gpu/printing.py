"""`gpu.source`."""

from typing import Any

from numpy.typing import DTypeLike

from optrules.arrays.array_step import array_step, printable
from optrules.arrays.given_parameters import read_parameters
from optrules.calling.rules import Rule
from optrules.calling.stand_ins import sample_parameters
from optrules.cuda.grid import lay_out
from optrules.plan.variants import with_fault
from optrules.stacks.stack import resolve


def source(rule: Rule[Any], dtype: DTypeLike = "float32", *, params: object = None) -> str:
    """The CUDA C++ that runs `rule`. It needs no GPU.

    The text holds no sizes or hyperparameters. It is for a small model of matrices in
    `dtype`, or else for `params`, given as to `Optimizer`.
    """
    rule = printable(rule)
    found, _ = read_parameters(sample_parameters(rule, dtype) if params is None else params)
    return lay_out(with_fault(array_step(resolve(rule, found), found).flow), {}).source
