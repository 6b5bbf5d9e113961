"""A step's arithmetic as a flat list of typed nodes, free of PyTensor objects."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from optrules.graph import Shape

# Named after PyTensor's scalar operations. Every back end prints all of these, and "cast".
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "neq", "isnan", "isinf")
# Those that C's mathematics library has, with their names there.
IN_LIBM = {
    **{x: x for x in ("sqrt", "pow", "exp", "expm1", "exp2", "log", "log1p", "log2", "log10")},
    **{x: x for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "erfc")},
    **{"arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2"},
    **{"floor": "floor", "ceil": "ceil", "trunc": "trunc"},
    **{"round_half_to_even": "rint", "round_half_away_from_zero": "round"},
}
ELEMENTWISE = (
    *COMPARISONS,
    *IN_LIBM,
    *("add", "sub", "mul", "true_div", "int_div", "mod", "neg", "abs", "sign", "sqr"),
    *("reciprocal", "sigmoid", "maximum", "minimum", "clip", "switch"),
    *("and_", "or_", "xor", "invert"),
)
# Those that are operators in C++.
OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "true_div": "/", "and_": "&", "or_": "|", "xor": "^"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "neq": "!="},
}
# Each reduction, with the operation that it repeats.
FOLDS = {"sum": "add", "max": "maximum", "min": "minimum"}
REDUCTIONS = tuple(FOLDS)
NO_PARAMETER = 2**32  # The first owner that is no parameter.
DTYPES = ("bool", "int8", "int16", "int32", "int64", "float32", "float64")

T = TypeVar("T", bound=Hashable)


class Buffer(NamedTuple):
    """An array that the step is given. `label` names it in errors."""

    dtype: str
    shape: Shape
    label: str


class Place(NamedTuple):
    """A C-ordered array that starts `offset` bytes into a buffer."""

    buffer: int
    offset: int
    dtype: str
    shape: Shape


class Node(NamedTuple):
    """One value. `args` are positions of earlier nodes, and `detail` depends on `op`:

    - "read": the `Place` to read. "constant": the value's bytes.
    - "norm_root", "norm_unit": the axes, as for `optrules.graph.norms.norm`.
    - "call": an `ArrayFunction`, and the full shapes of its arguments and then of its result.
    - "stack" (scalars into a vector), "reshape", "cast", elementwise: nothing.
    - "from_bfloat16", "from_float16", "to_bfloat16": nothing. See `optrules.graph.bfloat16`.
    - "to_float16": nothing. It rounds as "to_bfloat16" does.
    - "from_blocks", "to_blocks": nothing. See `optrules.graph.blocks`.
    - "part": the offset in bytes at which the value lies within its argument.
    - A reduction: nothing. It runs over the axes on which its shape is 1, or over all if a scalar.

    `owner` numbers the parameter that the value belongs to. Model-wide values have none, and
    other arrays, such as a mask, count from `NO_PARAMETER`.
    """

    op: str
    args: tuple[int, ...]
    dtype: str
    shape: Shape
    owner: int | None
    detail: Any = None


class Write(NamedTuple):
    place: Place
    value: int
    owner: int | None


class Requirement(NamedTuple):
    """A scalar that must be true, or else the step raises and writes nothing."""

    condition: int
    error: type[Exception]
    message: str


@dataclass(frozen=True)
class Dataflow:
    """Every write sees the buffers as they were before the step."""

    buffers: tuple[Buffer, ...]
    nodes: tuple[Node, ...]
    writes: tuple[Write, ...]
    requirements: tuple[Requirement, ...]

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The buffers that the step changes."""
        return tuple(sorted({write.place.buffer for write in self.writes}))

    @cached_property
    def digest(self) -> str:
        return sha256(repr(self).encode()).hexdigest()

    def as_tuples(self) -> tuple[list[tuple[object, ...]], ...]:
        """With none of these classes, for pickles."""
        return (
            list(map(tuple, self.buffers)),
            [(*x[:5], tuple(x.detail) if x.op == "read" else x.detail) for x in self.nodes],
            [(tuple(x.place), x.value, x.owner) for x in self.writes],
            list(map(tuple, self.requirements)),
        )

    @classmethod
    def from_tuples(cls, *lists: list[Any]) -> "Dataflow":
        buffers, nodes, writes, requirements = lists
        return cls(
            tuple(map(Buffer._make, buffers)),
            tuple(Node._make((*x[:5], Place(*x[5])) if x[0] == "read" else x) for x in nodes),
            tuple(Write(Place(*place), value, owner) for place, value, owner in writes),
            tuple(map(Requirement._make, requirements)),
        )


class Builder:
    """Collects nodes, keeping one copy of each."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._positions = {node: position for position, node in enumerate(nodes)}

    def add(self, node: Node) -> int:
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]

    def derive(
        self, op: str, args: Sequence[int], dtype: str, shape: Shape, detail: object = None
    ) -> int:
        owners = {owner for arg in args if (owner := self.nodes[arg].owner) is not None}
        model_wide = not owners or op == "stack" or (len(owners) > 1 and not shape)
        owner = None if model_wide else min(owners)
        return self.add(Node(op, tuple(args), dtype, shape, owner, detail))

    def read(self, place: Place, owner: int | None) -> int:
        return self.add(Node("read", (), place.dtype, place.shape, owner, place))

    def constant(self, value: ArrayLike, dtype: str) -> int:
        with np.errstate(over="ignore"):
            data = np.asarray(value).astype(dtype).tobytes()
        return self.add(Node("constant", (), dtype, (), None, data))

    def elementwise(self, op: str, dtype: str, *args: int) -> int:
        shapes = {self.nodes[arg].shape for arg in args}
        return self.derive(op, args, dtype, np.broadcast_shapes(*shapes))

    def cast(self, value: int, dtype: str, shape: Shape | None = None) -> int:
        """Convert a value, and broadcast it to `shape` if that is given."""
        node = self.nodes[value]
        shape = node.shape if shape is None else shape
        if (node.dtype, node.shape) == (dtype, shape):
            return value
        if node.op == "constant" and not shape:
            return self.constant(np.frombuffer(node.detail, node.dtype), dtype)
        return self.derive("cast", [value], dtype, shape)

    def reshape(self, value: int, shape: Shape) -> int:
        if self.nodes[value].op == "reshape":
            (value,) = self.nodes[value].args
        node = self.nodes[value]
        return value if node.shape == shape else self.derive("reshape", [value], node.dtype, shape)

    def reduce(self, op: str, value: int, shape: Shape = ()) -> int:
        node = self.nodes[value]
        return value if node.shape == shape else self.derive(op, [value], node.dtype, shape)

    def stack(self, values: Sequence[int], dtype: str) -> int:
        return self.derive("stack", [self.cast(x, dtype) for x in values], dtype, (len(values),))


def rebuilt(flow: Dataflow, build: Builder, visit: Callable[[Node], int]) -> Dataflow:
    """The dataflow with each node replaced by what `visit` adds to `build` for it."""
    moved: list[int] = []
    for node in flow.nodes:
        moved.append(visit(node._replace(args=tuple(moved[arg] for arg in node.args))))
    return Dataflow(
        flow.buffers,
        tuple(build.nodes),
        tuple(w._replace(value=moved[w.value]) for w in flow.writes),
        tuple(r._replace(condition=moved[r.condition]) for r in flow.requirements),
    )


def squeezed(shape: Shape) -> Shape:
    """An array of one element is a scalar to the plan."""
    return () if math.prod(shape) == 1 else shape


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Each reachable item once, after its children, in an order set by structure alone."""
    seen: set[T] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        item, expanded = pending.pop()
        if expanded:
            yield item
        elif item not in seen:
            seen.add(item)
            pending.append((item, True))
            pending += [(child, False) for child in reversed(list(children(item)))]
