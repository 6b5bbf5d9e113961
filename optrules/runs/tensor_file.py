"""Reads a safetensors file piece by piece, so that it can be checked without being held.

The library checks the header, but cannot read a piece in bounded memory: with "pread" each slice
reads its whole tensor, and with "mmap" every page that was read stays in the process.
"""

import json
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open

from optrules.cpu.threads import get_num_threads
from optrules.graph import Shape

T = TypeVar("T")

_KINDS = {"I": "int", "U": "uint", "F": "float", "C": "complex"}
_DTYPES = {f"{x}{bits}": f"{name}{bits}" for x, name in _KINDS.items() for bits in (8, 16, 32, 64)}
_DTYPES["BOOL"] = "bool"
_PIECE = 2**18  # Bytes. A piece is still in the cache when its checksum is taken.


class TensorFile:
    """Get one from `opened`. `forms` has each entry's dtype and shape."""

    def __init__(self, file: BufferedReader) -> None:
        self._file, self._lock = file, threading.Lock()
        self.name, self.size = file.name, os.fstat(file.fileno()).st_size
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.forms: dict[str, tuple[str, Shape]] = {
            name: (_DTYPES.get(x["dtype"], x["dtype"]), tuple(x["shape"]))
            for name, x in header.items()
        }
        self._spans = {
            name: [file.tell() + offset for offset in x["data_offsets"]]
            for name, x in header.items()
        }

    def checksum(self, name: str) -> int:
        (start, stop), total = self._spans[name], 0
        room = np.empty(min(_PIECE, stop - start), "uint8")
        for position in range(start, stop, _PIECE):
            piece = room[: stop - position]
            self._read(position, piece)
            total = zlib.crc32(piece, total)
        return total

    def read_into(self, name: str, array: np.ndarray) -> None:
        self._read(self._spans[name][0], array.reshape(-1).view("uint8"))

    def _read(self, position: int, room: np.ndarray) -> None:
        with self._lock:
            self._file.seek(position)
            if self._file.readinto(room) != room.size:
                raise OSError(f"{self.name} was cut short while it was being read.")


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[TensorFile]:
    """It goes on reading the same file if another process saves over it meanwhile."""
    with Path(path).open("rb") as file:
        try:
            with safe_open(path, "numpy", backend="pread"):
                checked = TensorFile(file)
        except SafetensorError as error:
            raise ValueError(
                f"{path} is cut short or is not a safetensors file, so nothing was loaded: {error}"
            ) from None
        yield checked


def fill_in_metadata(path: Path, key: str, text: str) -> None:
    """Replace a value in place, with ASCII text that takes as much room in JSON."""
    field = f'"{key}":'.encode()
    with path.open("r+b") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        file.seek(8 + header.index(field) + len(field))
        file.write(json.dumps(text).encode())


def checksums(checksum: Callable[[T], int], items: Iterable[T], size: int) -> list[int]:
    """`checksum` of each item, on several threads if their `size` in bytes repays starting them."""
    if size < 16 * _PIECE:
        return list(map(checksum, items))
    with ThreadPoolExecutor(get_num_threads()) as threads:
        return list(threads.map(checksum, items))
