"""The native function that runs every plan, from the tables that `program` lays out."""

from functools import cache

from optrules.cpu import system
from optrules.cpu.native import compiled
from optrules.cpu.pool import run_stage
from optrules.cpu.primitives import (
    INT8,
    INT64,
    pointer,
    record,
    stack_words,
)
from optrules.cpu.tables import OPERAND, PROGRAM, STAGE

# What `complain` is told. Any other value numbers a requirement.
WRONG_SHAPE, NO_MEMORY = -1, -2


def _run(address: int, arguments: int) -> int:
    """Run a step, given the buffers' addresses followed by the lengths of all their axes.

    On failure it writes nothing, sets a Python exception and returns 1. The caller holds the GIL.
    """
    program, given = record(address, PROGRAM, 0), pointer(arguments, INT64)
    for i in range(program.length_count):
        if given[program.buffer_count + i] != pointer(program.lengths, INT64)[i]:
            system.call_python(program.complain, WRONG_SHAPE, arguments)
            return 1
    workspace = system.allocate(program.initial_size + program.scratch_size)
    if not workspace:
        system.call_python(program.complain, NO_MEMORY, arguments)
        return 1
    system.copy_bytes(workspace, program.initial, program.initial_size)
    table = stack_words(2 + program.buffer_count) + 16
    system.copy_bytes(table, arguments, 8 * program.buffer_count)
    buffers = pointer(table, INT64)
    buffers[-1], buffers[-2] = workspace, workspace + program.initial_size  # INITIAL, SCRATCH
    room = stack_words(program.room_words)

    for number in range(program.stage_count):
        if number == program.stage_count - 1:
            for i in range(program.flag_count):
                flag = record(program.flags, OPERAND, i)
                if not pointer(buffers[flag.buffer] + flag.offset, INT8)[0]:
                    system.free(workspace)
                    system.call_python(program.complain, i, arguments)
                    return 1
        stage = record(program.stages, STAGE, number)
        run_stage(address, number, table, room)
        if stage.calls and system.call_python(stage.calls, table, 0):
            system.free(workspace)
            return 1
    system.free(workspace)
    return 0


@cache
def compiled_run() -> int:
    return compiled(_run)
