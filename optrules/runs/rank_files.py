"""Where the ranks of an MPI job keep the state that is each one's own.

Each writes a file beside rank 0's, so that a save needs no message and never waits for a rank.
"""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from optrules.ranks.agreement import Ranks
from optrules.records.entries import Entry
from optrules.records.record import Record
from optrules.runs.tensor_file import opened

STAMP = "optrules.ranks"


def own_entries(found: list[Record], entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Those that can differ between ranks. A run in one process has none."""
    groups = _ranks(found)
    common = {entry for ranks in groups for entry in ranks.common_entries()}
    return {name: x for name, x in entries.items() if groups and x not in common}


def rank_path(path: str | os.PathLike[str], rank: int) -> Path:
    return Path(f"{Path(path).resolve()}.rank{rank}")


def stamp(found: list[Record]) -> str:
    """The same on all ranks that save at the same call of one run."""
    groups = _ranks(found)
    widest = max(groups, key=lambda ranks: ranks.comm.size)
    in_a_cycle = any(any(ranks.cycle_counts()) for ranks in groups)
    return json.dumps({"size": widest.comm.size, "at": widest.position(), "in_a_cycle": in_a_cycle})


def has_rank_files(
    path: str | os.PathLike[str], saved_stamp: str, found: list[Record], strict: bool
) -> bool:
    """Whether each rank has its file from the same save. All ranks come to the same answer."""
    saved, size = json.loads(saved_stamp), max(ranks.comm.size for ranks in _ranks(found))
    others = (rank_path(path, rank) for rank in range(1, size))
    if saved["size"] != size:
        problem = f"{path} was saved on {saved['size']} ranks, not {size}"
    elif absent := [x.name for x in others if _stamp_in(x) != saved_stamp]:
        problem = f"{', '.join(absent)} is missing, or is not from the same save as {path}"
    else:
        return True
    if saved["in_a_cycle"] and strict:
        raise ValueError(
            f"{problem}. Each rank had steps or gradients that were not yet averaged, so nothing "
            "was loaded. Call save on every rank, or pass strict=False to give all rank 0's state."
        )
    warnings.warn(f"{problem}, so every rank resumes with rank 0's state.", stacklevel=3)
    return False


def _stamp_in(path: Path) -> str | None:
    if not path.exists():
        return None
    with opened(path) as file:
        return file.metadata.get(STAMP)


def _ranks(found: list[Record]) -> list[Ranks]:
    return [record.ranks for record in found if record.ranks]
