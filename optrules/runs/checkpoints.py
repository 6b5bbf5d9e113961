"""A run's state as a safetensors file. docs/checkpoints.md has the format."""

import json
import os
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.numpy import save_file

from optrules.config.reading import from_config
from optrules.config.writing import to_config
from optrules.defining.kinds import Flag
from optrules.records.entries import Entry
from optrules.records.record import Record
from optrules.released.records import once_left_out
from optrules.runs.finding import records
from optrules.runs.races import undisturbed
from optrules.runs.rank_files import STAMP, has_rank_files, own_entries, rank_path, stamp
from optrules.runs.snapshots import LoadReport, entries_of, loading, matched, restore
from optrules.runs.tensor_file import TensorFile, checksums, fill_in_metadata, opened

VERSION = 1
_METADATA = "__metadata__"  # No entry can have this name.


class _Metadata(NamedTuple):
    extra: object
    averaged: bool
    checksums: dict[str, int]


def save(path: str | os.PathLike[str], updates: object, *, extra: object = None) -> None:
    """Write the parameters and the optimizer's state to one file.

    Given a compiled function, it also writes the other shared variables that this updates, such as
    running statistics and the generators of dropout.

    The file is replaced only once the new one is whole. `extra` is anything that JSON can hold,
    such as the epoch, and `load` returns it. Under `optrules.distributed`, rank 0 writes it, and
    any state that is another rank's own goes in a file beside it.
    """
    found, entries = records(updates), entries_of(updates)
    own, rank = own_entries(found, entries), max(record.rank for record in found)
    if rank and not own:
        return
    metadata = {
        "optrules.version": str(VERSION),
        "optrules.rules": json.dumps([_description(record) for record in found]),
        "optrules.extra": json.dumps(extra, default=_plain),
        "optrules.averaged": json.dumps(any(record.averaging for record in found)),
    }
    if own:
        metadata[STAMP] = stamp(found)
    if rank:
        path, entries = rank_path(path, rank), own
    try:
        with _replacing(Path(path).resolve()) as draft, undisturbed(found, "save"):
            _write(draft, entries, metadata)
    except (OSError, SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        reason = getattr(error, "strerror", None) or error
        raise kind(f"Could not save {path}: {reason}. Any earlier file there is whole.") from error


def load(path: str | os.PathLike[str], updates: object, *, strict: bool = True) -> LoadReport:
    """Check a file from `save`, and then write it to the parameters and the optimizer's state.

    The rule must be the one that saved it, though its options may differ. With `strict=False`, any
    safetensors file will do: the entries whose name, shape and dtype match are loaded.
    """
    strict = Flag().clean(strict, "strict")
    with ExitStack() as stack:
        files = [stack.enter_context(opened(path))]
        stack.enter_context(loading(updates, files[0].forms))
        found, entries = records(updates), entries_of(updates)
        saved = _checked_metadata(path, files[0].metadata, found, strict)
        saved_stamp = files[0].metadata.get(STAMP) if own_entries(found, entries) else None
        rank = max(record.rank for record in found)
        if saved_stamp and has_rank_files(path, saved_stamp, found, strict) and rank:
            files.append(stack.enter_context(opened(rank_path(path, rank))))
        holders = {name: file for file in files for name in file.forms}
        forms = {name: file.forms[name] for name, file in holders.items()}
        optional = () if saved.checksums else once_left_out(entries)
        match = matched(found, entries, forms, strict, str(path), saved.averaged, optional)
        wanted = dict.fromkeys(match.sources.values())
        for file in files if saved.checksums else ():
            _refuse_damage(file, [name for name in wanted if holders[name] is file])

        def fill(name: str, entry: Entry) -> None:
            with entry.overwritten() as array:
                holders[name].read_into(name, array)

        restore(found, match, fill)
    match.report.extra = saved.extra
    return match.report


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A file to write, which then takes the target's place. Writers to one target take turns."""
    # A folder with a fixed name, so that the next save clears whatever a killed one left in it.
    folder, lock = (target.with_name(f".{target.name}.{x}") for x in ("saving", "lock"))
    target.parent.stat()  # The lock would create a missing folder.
    with FileLock(lock):
        try:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            # No writer can take another's draft for its own, even where locks do not work.
            (draft := folder / secrets.token_hex(8)).touch()
            mode = (target if target.exists() else draft).stat().st_mode
            yield draft
            draft.chmod(mode | 0o200)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            _rename(draft, target)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                lock.unlink()


def _rename(draft: Path, target: Path) -> None:
    """Windows refuses while the target is open, as it is during a load or a virus scan."""
    for _ in range(300 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            draft.replace(target)
            return
        time.sleep(0.1)
    draft.replace(target)


def _write(path: Path, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
    """The checksums are taken while the file is written, and then fill a blank in its header."""
    tensors = {name: entry.read() for name, entry in entries.items()}
    names, size = [*tensors, _METADATA], sum(x.nbytes for x in tensors.values())
    blank = json.dumps(dict.fromkeys(names, 2**32))
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(checksums, zlib.crc32, tensors.values(), size)
        save_file(tensors, path, metadata | {"optrules.checksums": blank})
    sums = dict(zip(names, [*pending.result(), _metadata_checksum(metadata)], strict=True))
    fill_in_metadata(path, "optrules.checksums", json.dumps(sums).ljust(len(blank)))


def _metadata_checksum(metadata: dict[str, str]) -> int:
    texts = (metadata.get(f"optrules.{key}", "") for key in ("rules", "extra", "averaged"))
    return zlib.crc32("".join(texts).encode())


def _refuse_damage(file: TensorFile, names: list[str]) -> None:
    saved = json.loads(file.metadata.get("optrules.checksums", "{}"))
    found = checksums(file.checksum, names, file.size)
    damaged = [name for name, x in zip(names, found, strict=True) if x != saved.get(name)]
    if _metadata_checksum(file.metadata) != saved.get(_METADATA):
        damaged.append("the metadata")
    if damaged:
        raise ValueError(
            f"{file.name} is damaged, so nothing was loaded: the checksum fails for "
            f"{', '.join(damaged)}. If you edited the file, remove its optrules.checksums metadata."
        )


def _description(record: Record) -> dict[str, object]:
    try:
        config = to_config(from_config(record.text))
    except ValueError:  # It holds a variable or a function.
        config = None
    return {
        "outline": record.outline,
        "text": record.text,
        "config": config,
        "params": record.labels,
    }


def _plain(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"extra must be what JSON can hold, but has {value!r}.")
    return value.tolist()


def _checked_metadata(
    path: str | os.PathLike[str], metadata: dict[str, str], found: list[Record], strict: bool
) -> _Metadata:
    advice = "Pass strict=False to load the entries that fit."
    if "optrules.version" not in metadata:
        if strict:
            raise ValueError(f"{path} was not saved by optrules. {advice}")
        return _Metadata(extra=None, averaged=False, checksums={})
    if (version := metadata["optrules.version"]) != str(VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this optrules reads up to {VERSION}. "
            "Upgrade optrules."
        )
    try:
        saved = " and ".join(rule["outline"] for rule in json.loads(metadata["optrules.rules"]))
        values = _Metadata(
            extra=json.loads(metadata["optrules.extra"]),
            averaged=json.loads(metadata.get("optrules.averaged", "false")),
            checksums=dict(json.loads(metadata.get("optrules.checksums", "{}"))),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} has damaged metadata: {error!r}.") from None
    if strict and saved != (ours := " and ".join(record.outline for record in found)):
        raise ValueError(
            f"{path} was saved by {saved}, but these updates are from {ours}. {advice}"
        )
    return values
