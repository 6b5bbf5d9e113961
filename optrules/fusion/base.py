"""What the Ops that run a dataflow have in common, whatever they run it on."""

import pickle
import zlib
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op

from optrules.graph import Tensor
from optrules.pickling import Stored
from optrules.plan.dataflow import Dataflow
from optrules.plan.lifting import Calls


class DataflowOp(Stored, Op):
    """Takes a dataflow's buffers, and returns new values for those that it writes."""

    alignment = 1  # Packed slots should start at multiples of this many elements.
    calls: Calls = ()

    def __init__(self, flow: Dataflow) -> None:
        # It is kept small, since PyTensor's rewriters and Numba may hold on to it.
        self._packed, self._digest = zlib.compress(pickle.dumps(flow.as_tuples()), 1), flow.digest

    @property
    def flow(self) -> Dataflow:
        return _unpacked(self._packed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "flow" in state:  # In older pickles.
            DataflowOp.__init__(self, state.pop("flow"))
        self.__dict__.update(state)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> Hashable:
        return self._digest

    def make_node(self, *inputs: Tensor) -> Apply:
        return Apply(self, inputs, [inputs[index].type() for index in self.flow.written])

    def infer_shape(self, *args: list[tuple[Tensor, ...]]) -> list[tuple[Tensor, ...]]:
        input_shapes = args[-1]  # What comes before differs between PyTensor versions.
        return [input_shapes[index] for index in self.flow.written]

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def pullback(self, *_: object) -> list[Tensor]:
        raise TypeError("A fused step has no gradient. Call the rule with fused=False.")

    L_op = pullback


@lru_cache(maxsize=8)
def _unpacked(packed: bytes) -> Dataflow:
    flow = pickle.loads(zlib.decompress(packed))
    return flow if isinstance(flow, Dataflow) else Dataflow.from_tuples(*flow)  # Older pickles.
