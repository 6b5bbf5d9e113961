"""A run's state as a safetensors file. docs/checkpoints.md has the format."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from optrules.config.reading import from_config
from optrules.config.writing import to_config
from optrules.core.kinds import Flag
from optrules.core.record import Record
from optrules.runs.finding import named_entries, records
from optrules.runs.snapshots import LoadReport, restore

VERSION = 1
_DTYPES = {"BOOL": "bool", "U8": "uint8", "F32": "float32", "F64": "float64"}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


def save(path: str | os.PathLike[str], updates: Any, *, extra: Any = None) -> None:
    """Write the parameters and the optimizer's state to one file.

    The file is replaced only once the new one is whole. `extra` is anything that JSON can hold,
    such as the epoch, and `load` returns it. Under `optrules.distributed`, only rank 0 writes.
    """
    found, target = records(updates), Path(path).resolve()
    if any(record.rank for record in found):
        return
    metadata = {
        "optrules.version": str(VERSION),
        "optrules.rules": json.dumps([_description(record) for record in found]),
        "optrules.extra": json.dumps(extra, default=_plain),
    }
    tensors = {name: entry.read() for name, entry in named_entries(found).items()}
    # A folder with a fixed name, so that the next save clears whatever a killed one left in it.
    folder = target.with_name(f".{target.name}.saving")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir()
        (draft := folder / target.name).touch()
        mode = (target if target.exists() else draft).stat().st_mode
        save_file(tensors, draft, metadata)
        draft.chmod(mode | 0o200)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        reason = getattr(error, "strerror", None) or error
        raise kind(f"Could not save {path}: {reason}. Any earlier file there is whole.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def load(path: str | os.PathLike[str], updates: Any, *, strict: bool = True) -> LoadReport:
    """Check a file from `save`, and then write it to the parameters and the optimizer's state.

    The rule must be the one that saved it, though its options may differ. With `strict=False`, any
    safetensors file will do: the entries whose name, shape and dtype match are loaded.
    """
    found, strict = records(updates), Flag().clean(strict, "strict")
    Path(path).open("rb").close()  # For Python's own error, which says what is wrong with a path.
    try:
        # Mapping the file instead would count as a second copy in memory.
        with safe_open(path, "numpy", backend="pread") as file:
            extra = _check_metadata(path, file.metadata() or {}, found, strict)
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            forms = {
                name: (_DTYPES.get(x.get_dtype(), x.get_dtype()), tuple(x.get_shape()))
                for name, x in slices.items()
            }
            report = restore(found, forms, file.get_tensor, strict, str(path))
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut short or is not a safetensors file, so nothing was loaded: {error}"
        ) from None
    report.extra = extra
    return report


def _description(record: Record) -> dict[str, Any]:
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


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"extra must be what JSON can hold, but has {value!r}.")
    return value.tolist()


def _check_metadata(path: Any, metadata: dict[str, str], found: list[Record], strict: bool) -> Any:
    """Return the file's `extra`."""
    advice = "Pass strict=False to load the entries that fit."
    if "optrules.version" not in metadata:
        if strict:
            raise ValueError(f"{path} was not saved by optrules. {advice}")
        return None
    if (version := metadata["optrules.version"]) != str(VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this optrules reads up to {VERSION}. "
            "Upgrade optrules."
        )
    try:
        saved = " and ".join(rule["outline"] for rule in json.loads(metadata["optrules.rules"]))
        extra = json.loads(metadata["optrules.extra"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} has damaged metadata: {error!r}.") from None
    if strict and saved != (ours := " and ".join(record.outline for record in found)):
        raise ValueError(
            f"{path} was saved by {saved}, but these updates are from {ours}. {advice}"
        )
    return extra
