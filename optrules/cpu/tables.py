"""Records that Python lays out and native code reads. A plural name holds an array's address."""

import numpy as np


def _record(fields: str) -> np.dtype:
    return np.dtype([(name, "int64") for name in fields.split()])


PROGRAM = _record(
    "stages stage_count lengths length_count buffer_count flags flag_count "
    "initial initial_size scratch_size room_words pool helper_main complain"
)
# `calls` is a Python function of the table of buffers, or 0.
STAGE = _record("tasks task_count most_threads calls")
# Elements `start` to `stop` of a loop, which make up its `part`-th task.
TASK = _record("loop start stop part")
# `lengths` are the loop's axes, innermost first. `strides` has a row of operands for each.
# `gate` is 0, or else the OPERAND of a boolean without which it is skipped.
# The operands end with the seeds of those that are encoded. `size` is the number of elements.
LOOP = _record("kernel operands operand_count lengths strides gate size")
# A kernel's table starts with so many words: the first element's position, and the loop's size.
HEAD = 2
OPERAND = _record("buffer offset part_stride")

POOL = _record("limit helpers")
# `job` is an atomic mailbox, and `wake` is released when it stops being empty. The caller that
# sets `claimed` starts the thread, and sets `ready` once the other fields can be used.
HELPER = _record("job claimed ready wake thread share")
# What the threads of one stage share. It starts with two atomic counters, and is followed by one
# for each thread's share of the tasks.
JOB = _record("unfinished users threads done tasks task_count buffers room_words")

CELLS = _record("run program count array_type true word_count")
# `source`, `result` and `computed` are lists of one item. `needed` has NumPy's flags.
CELL = _record("source descriptor rank needed result computed")
