"""The PyTensor Op that updates all tensors at once on the CPU."""

from collections.abc import Sequence
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.link.c.op import COp
from pytensor.link.c.type import Generic
from pytensor.link.numba.dispatch import basic as numba_dispatch

from optrules.cpu import c_entry, numba_entry, python_entry
from optrules.cpu.compiling import cache_key
from optrules.fusion.base import DataflowOp
from optrules.plan.dataflow import Dataflow


class FusedStep(DataflowOp, COp):
    """Overwrites the inputs listed in `in_place`, and works on copies of the others."""

    params_type: Any = Generic()

    def __init__(self, flow: Dataflow, in_place: frozenset[int] = frozenset()) -> None:
        self.flow, self.in_place = flow, in_place
        self.destroy_map = {out: [i] for out, i in enumerate(flow.written) if i in in_place}

    def __str__(self) -> str:
        return f"FusedStep{{{len(self.in_place)} of {len(self.flow.written)} in place}}"

    def _key(self) -> tuple[str, frozenset[int]]:
        return self.flow.digest, self.in_place

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        results = python_entry.run_step(self.flow, self.in_place, inputs)
        for storage, result in zip(output_storage, results, strict=True):
            storage[0] = result

    def get_params(self, node: Apply) -> Any:
        return c_entry.addresses(self.flow)

    def c_support_code(self, **_: Any) -> str:
        return c_entry.SUPPORT_CODE

    def c_code(self, node: Apply, name: str, inputs: Any, outputs: Any, sub: Any) -> str:
        return c_entry.step_code(
            self.flow, self.in_place, inputs, outputs, sub["params"], sub["fail"]
        )

    def c_code_cache_version(self) -> tuple[int, ...]:
        return (int(cache_key("")[:8], 16),)


@numba_dispatch.register_funcify_and_cache_key(FusedStep)
def _numba_step(op: FusedStep, **_: Any) -> tuple[Any, str]:
    return numba_entry.step_function(op.flow, op.in_place)


def _funcify_without_wrapper(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Spare `FusedStep` the function that PyTensor puts around each Op to cache it separately.

    The step has nothing of its own to cache, and a wrapper with two arguments per tensor adds a
    third to the compile time. PyTensor has no hook for this. Every other Op goes its usual way.
    """
    if isinstance(op, FusedStep):
        return _numba_step(op)
    return _funcify_with_wrapper(op, *args, **kwargs)


_funcify_with_wrapper = numba_dispatch.numba_funcify_ensure_cache
numba_dispatch.numba_funcify_ensure_cache = _funcify_without_wrapper
