"""Cuts a dataflow into stages of independent loops. This is what a back end prints.

A loop runs a kernel over one shape: a tensor, its slices, or a scalar. Values of that shape are
recomputed inside each loop that needs them. Only values that cross from one shape to another, such
as a norm or a step size, are stored. All writes to the caller's buffers are in the last stage.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from optrules.graph import Shape
from optrules.graph.array_functions import ArrayFunction
from optrules.plan.coded import Encoder, with_blocks_as_floats
from optrules.plan.dataflow import REDUCTIONS, Dataflow, Node, Place, postorder
from optrules.plan.gates import Gates, without_gates
from optrules.plan.one_pass_norms import with_norms_as_sums

# The plan's own two buffers. INITIAL starts each step as `Plan.initial`, SCRATCH as anything.
INITIAL, SCRATCH = -1, -2
# Each pattern of strides is compiled anew, which pays only for several loops.
_SHORTEST_RUN = 8


class Instruction(NamedTuple):
    """An operation on earlier instructions, or a "load" of the operand `args[0]`."""

    op: str
    args: tuple[int, ...]
    dtype: str


class Output(NamedTuple):
    """Stores an instruction's value in an operand, or folds it in with a reduction."""

    operand: int
    value: int
    reduction: str | None


class Kernel(NamedTuple):
    """The work on one element. It holds no sizes or numbers, so like tensors share it."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]


class Encoded(NamedTuple):
    """An operand that is written as 8-bit blocks while `when` holds, and its rounding's seeds."""

    operand: int
    step: Place
    salt: Place
    when: Place


class Loop(NamedTuple):
    """A kernel over `shape`, to which the operands broadcast.

    If it has a `gate`, it runs only while that boolean holds. A loop over like scalars has
    `strides`, which give each operand's distance in bytes from one to the next. The kernel sees
    float32 in the operands that are `decoded` or `encoded`, but memory holds 8-bit blocks.
    """

    kernel: Kernel
    shape: Shape
    operands: tuple[Place, ...]
    gate: Place | None = None
    strides: tuple[int, ...] = ()
    decoded: tuple[int, ...] = ()
    encoded: tuple[Encoded, ...] = ()

    @property
    def coded(self) -> list[int]:
        return sorted({*self.decoded, *(x.operand for x in self.encoded)})


class ArrayCall(NamedTuple):
    """An array function on the first operands, which fills the last. All have full shapes."""

    function: ArrayFunction
    operands: tuple[Place, ...]


class Workspace:
    """Hands out places in INITIAL and SCRATCH."""

    def __init__(self) -> None:
        self.initial = bytearray()
        self.scratch_size = 0

    def holding(self, data: bytes, dtype: str, shape: Shape) -> Place:
        place = Place(INITIAL, len(self.initial), dtype, shape)
        self.initial += data + bytes(-len(data) % 8)
        return place

    def accumulator(self, reduction: str, dtype: str, shape: Shape) -> Place:
        start = np.full(shape, identity(reduction, np.dtype(dtype)), dtype)
        return self.holding(start.tobytes(), dtype, shape)

    def empty(self, dtype: str, shape: Shape) -> Place:
        place = Place(SCRATCH, self.scratch_size, dtype, shape)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.scratch_size += size + -size % 8
        return place


@dataclass
class Plan:
    """`flags` has a boolean for each requirement, ready before the last stage starts.

    Each stage's `calls` depend neither on its loops nor on one another.
    """

    stages: list[list[Loop]]
    calls: list[list[ArrayCall]]
    workspace: Workspace
    flags: list[Place]


def plan(flow: Dataflow) -> Plan:
    flow, decoded, encoders = with_blocks_as_floats(with_norms_as_sums(flow))
    return _Planner(*without_gates(flow), decoded, encoders).plan()


# (passes over tensors so far, small stages since the last such pass)
Time = tuple[float, float]
_START: Time = (0, 0)
_END: Time = (math.inf, 0)


class _Job(NamedTuple):
    """Put a node's value in a place."""

    value: int
    place: Place
    reduction: str | None = None


class _Planner:
    def __init__(
        self, flow: Dataflow, gates: Gates, decoded: set[Place], encoders: dict[Place, Encoder]
    ) -> None:
        self.flow, self.gates, self.decoded, self.encoders = flow, gates, decoded, encoders
        self.nodes = flow.nodes
        self.workspace = Workspace()
        self.jobs: dict[tuple[Time, int | None, Shape], list[_Job]] = defaultdict(list)
        self.calls: dict[Time, list[ArrayCall]] = defaultdict(list)
        self.ready: dict[int, Time] = {}  # when a loop could first compute the node
        self.form: dict[int, int] = {}  # equal for the same expression on different tensors
        self.forms: dict[tuple[object, ...], int] = {}
        self.stored: dict[int, tuple[Place, Time]] = {}  # where it is, and from when

    def plan(self) -> Plan:
        # One tensor after another, so that like scalars get evenly spaced places.
        writes = sorted(self.flow.writes, key=lambda w: -1 if w.owner is None else w.owner)
        conditions = [requirement.condition for requirement in self.flow.requirements]
        roots = [*(w.value for w in writes), *conditions, *self.gates.values()]
        roots += [node for each in self.encoders.values() for node in each[:4]]
        for position in postorder(roots, self._args):
            self._schedule(position)
        flags = [self._store(condition)[0] for condition in conditions]
        gates = {key: self._store(condition)[0] for key, condition in self.gates.items()}
        seeds = {
            x: [self._store(node)[0] for node in each[:3]] for x, each in self.encoders.items()
        }
        # A block that is not encoded must still reach another buffer.
        carried = [
            copy_loop(x.old, x.new)._replace(gate=self._store(x.otherwise)[0])
            for x in self.encoders.values()
            if x.old != x.new
        ]
        for write in writes:
            self._usable(write.value, write.owner, write.place.shape)
            self.jobs[_END, write.owner, write.place.shape].append(_Job(write.value, write.place))

        stages: dict[Time, list[Loop]] = defaultdict(list, {_END: []})
        for (time, owner, shape), jobs in self.jobs.items():
            if math.prod(shape):
                gate = gates.get((owner, shape)) if time == _END else None
                stages[time].append(self._loop(owner, shape, jobs)._replace(gate=gate))
        stages[_START] += self._snapshots(stages[_END])
        stages[_END] += carried
        if self.decoded or seeds:
            for loops in stages.values():
                loops[:] = [_with_coding(loop, self.decoded, seeds) for loop in loops]
        times = sorted({*stages, *self.calls})
        calls = [self.calls[time] for time in times]
        return Plan([_batched(stages[time]) for time in times], calls, self.workspace, flags)

    def _snapshots(self, last: list[Loop]) -> list[Loop]:
        """Point each loop at a copy of whatever another overwrites. Returns the copying loops."""
        writers = {
            loop.operands[output.operand][:2]: (i, output.operand)
            for i, loop in enumerate(last)
            for output in loop.kernel.outputs
        }
        copies: dict[Place, Place] = {}

        def safe(place: Place, use: tuple[int, int]) -> Place:
            if writers.get(place[:2], use) == use:
                return place
            if place not in copies:
                copies[place] = self.workspace.empty(place.dtype, place.shape)
            return copies[place]

        for i, loop in enumerate(last):
            operands = tuple(safe(place, (i, j)) for j, place in enumerate(loop.operands))
            last[i] = loop._replace(operands=operands, gate=loop.gate and safe(loop.gate, (i, -1)))
        return [copy_loop(source, copy) for source, copy in copies.items()]

    def _args(self, position: int) -> tuple[int, ...]:
        return self.nodes[position].args

    def _schedule(self, position: int) -> None:
        node, workspace = self.nodes[position], self.workspace
        form = (node.op, node.dtype, *(self.form[arg] for arg in node.args))
        self.form[position] = self.forms.setdefault(form, len(self.forms))
        if node.op == "read":
            self.stored[position] = node.detail, _START
        elif node.op == "constant":
            self.stored[position] = workspace.holding(node.detail, node.dtype, ()), _START
        elif node.op in ("reshape", "part"):
            place, time = self._store(node.args[0])
            offset = place.offset + (node.detail or 0)
            self.stored[position] = Place(place.buffer, offset, node.dtype, node.shape), time
        elif node.op == "stack":
            place = workspace.empty(node.dtype, node.shape)
            size = np.dtype(node.dtype).itemsize
            times = [
                self._assign(_Job(arg, place._replace(offset=place.offset + i * size, shape=())))
                for i, arg in enumerate(node.args)
            ]
            self.stored[position] = place, max(times)
        elif node.op == "call":
            self.stored[position] = self._call(node)
        elif node.op in REDUCTIONS:
            place = workspace.accumulator(node.op, node.dtype, node.shape)
            self.stored[position] = place, self._assign(_Job(node.args[0], place, node.op))
        else:
            self.ready[position] = max(
                self._usable(arg, node.owner, node.shape) for arg in node.args
            )
            return
        self.ready[position] = self.stored[position][1]

    def _call(self, node: Node) -> tuple[Place, Time]:
        (function, shapes), result = node.detail, self.workspace.empty(node.dtype, node.shape)
        places, times = zip(*map(self._store, node.args), strict=True)
        pairs = zip([*places, result], shapes, strict=True)
        passes, steps = max(times)
        operands = tuple(place._replace(shape=shape) for place, shape in pairs)
        self.calls[passes, steps].append(ArrayCall(function, operands))
        return result, (passes, steps + 1)

    def _usable(self, position: int, owner: int | None, shape: Shape) -> Time:
        """When the loop for this owner and shape can use a value, which is stored if need be."""
        inline = self._is_inline(position, owner, shape)
        return self.ready[position] if inline else self._store(position)[1]

    def _is_inline(self, position: int, owner: int | None, shape: Shape) -> bool:
        node = self.nodes[position]
        if node.op in ("read", "constant", "reshape", "part", "stack", "call", *REDUCTIONS):
            return False
        return node.shape == shape and (bool(shape) or node.owner == owner)

    def _store(self, position: int) -> tuple[Place, Time]:
        if position not in self.stored:
            node = self.nodes[position]
            place = self.workspace.empty(node.dtype, node.shape)
            self.stored[position] = place, self._assign(_Job(position, place))
        return self.stored[position]

    def _assign(self, job: _Job) -> Time:
        """Give the job to a loop, and return the time from which its result can be read."""
        node = self.nodes[job.value]
        passes, steps = self.ready[job.value]
        if job.reduction and node.owner is not None:
            # Wait for the small stages, so that one pass serves as many reductions as it can.
            self.jobs[(passes, math.inf), node.owner, node.shape].append(job)
            return passes + 1, 0
        self.jobs[(passes, steps), node.owner, node.shape].append(job)
        return passes, steps + 1

    def _loop(self, owner: int | None, shape: Shape, jobs: list[_Job]) -> Loop:
        jobs = sorted(jobs, key=lambda job: self.form[job.value])
        operands: dict[Place, int] = {}
        instructions: list[Instruction] = []
        computed: dict[int, int] = {}

        def operand(place: Place) -> int:
            return operands.setdefault(place, len(operands))

        def inline_args(position: int) -> tuple[int, ...]:
            return self._args(position) if self._is_inline(position, owner, shape) else ()

        for position in postorder([job.value for job in jobs], inline_args):
            node = self.nodes[position]
            computed[position] = len(instructions)
            if args := inline_args(position):
                instructions.append(
                    Instruction(node.op, tuple(computed[x] for x in args), node.dtype)
                )
            else:
                instructions.append(
                    Instruction("load", (operand(self.stored[position][0]),), node.dtype)
                )
        outputs = tuple(Output(operand(j.place), computed[j.value], j.reduction) for j in jobs)
        return Loop(Kernel(tuple(instructions), outputs), shape, tuple(operands))


def _with_coding(loop: Loop, decoded: set[Place], seeds: dict[Place, list[Place]]) -> Loop:
    places, loads = loop.operands, (x.args[0] for x in loop.kernel.instructions if x.op == "load")
    written = [x.operand for x in loop.kernel.outputs if places[x.operand] in seeds]
    return loop._replace(
        decoded=tuple(j for j in loads if places[j] in decoded),
        encoded=tuple(Encoded(j, *seeds[places[j]]) for j in written),
    )


def _batched(loops: list[Loop]) -> list[Loop]:
    """Make one loop of each long run of like scalar loops, such as the tensors' step counts."""
    found: list[Loop] = []
    runs: dict[Kernel, list[list[Loop]]] = defaultdict(list)
    for loop in loops:
        # Rounding draws its noise by position, which must stay 0.
        if loop.shape or any(x.op.startswith("to_") for x in loop.kernel.instructions):
            found.append(loop)
            continue
        run = runs[loop.kernel][-1] if runs[loop.kernel] else []
        strides = _distances(run[-1], loop) if run else None
        if strides and (len(run) == 1 or strides == _distances(*run[:2])):
            run.append(loop)
        else:
            runs[loop.kernel].append([loop])
    for run in chain.from_iterable(runs.values()):
        if len(run) < _SHORTEST_RUN:
            found += run
            continue
        strides, shape = _distances(*run[:2]), (len(run),)
        pairs = zip(run[0].operands, strides, strict=True)
        operands = tuple(x._replace(shape=shape) if stride else x for x, stride in pairs)
        found.append(Loop(run[0].kernel, shape, operands, strides=strides))
    return found


def _distances(first: Loop, second: Loop) -> tuple[int, ...]:
    """Empty unless each pair of operands is in one buffer."""
    pairs = list(zip(first.operands, second.operands, strict=True))
    alike = all(a.buffer == b.buffer for a, b in pairs)
    return tuple(b.offset - a.offset for a, b in pairs) if alike else ()


def copy_loop(source: Place, target: Place, reduction: str | None = None) -> Loop:
    """A loop that copies, or reduces, one place into another."""
    kernel = Kernel((Instruction("load", (0,), source.dtype),), (Output(1, 0, reduction),))
    return Loop(kernel, source.shape, (source, target))


def identity(reduction: str, dtype: np.dtype) -> float:
    if reduction == "sum":
        return 0
    if dtype.kind == "i":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        return lowest if reduction == "max" else highest
    if dtype.kind == "b":
        return reduction == "min"
    return -math.inf if reduction == "max" else math.inf
