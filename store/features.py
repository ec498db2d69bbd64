"""Features computed from records, kept beside the records' file and erased with it.

They can always be computed again, so no fault here is an error: a row that is missing or damaged
is reported as absent, and one that cannot be written is dropped. Nothing is synced.

A file is rows of one size, each ending in a checksum. The first two are a count of the records
filled in, and a probe by which the caller knows its own features. One for each record follows.
"""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.files import write_atomically
from store.records import read_equal_records

SUFFIX = ".features"
MOST_BYTES = 8_000_000_000
_SHARE_OF_FREE_SPACE = 0.25
_FILLED, _PROBE = np.array([-2]), np.array([-1])
_HEADER_ROWS = 2
_ODD = np.uint64(0x9E3779B97F4A7C15)

Rows = NDArray[np.void]


class FeatureFile:
    """For the first `capacity` of a file's `records`; `share_out` says how many that is."""

    def __init__(self, source: Path, key: str, fields: Sequence[Any], records: int) -> None:
        self.path = source.with_name(f"{source.name}.{key}{SUFFIX}")
        self.row = np.dtype([*fields, ("checksum", "<u8")], align=True)
        self.wanted_bytes = (_HEADER_ROWS + records) * self.row.itemsize
        self.capacity = 0
        self.filled = 0
        self._source = source
        self._factors = np.arange(1, self.row.itemsize // 4 - 2, 2, dtype=np.uint64) * _ODD

    def probe(self) -> np.void | None:
        """The probe that the file was started with, if it is there and whole."""
        rows, whole = self.read(np.concatenate([_FILLED, _PROBE]))
        self.filled = int(_words(rows)[0, 0]) if whole[0] else 0
        return rows[1] if self.capacity and whole[1] else None

    def start(self, probe: Rows) -> None:
        """Replace whatever is there by a file with no records' rows."""
        self.filled = 0
        if not self.capacity:
            return
        try:
            self.path.unlink(missing_ok=True)
            write_atomically(self.path, b"", durable=False)
            # Looked for after ours is made, since an eraser takes the records' file first.
            self._source.stat()
            os.truncate(self.path, (_HEADER_ROWS + self.capacity) * self.row.itemsize)
            self.write(_PROBE, probe)
        except OSError:
            self.capacity = 0
            _discard(self.path)

    def note_filled(self, count: int) -> None:
        self.filled = count
        row = np.zeros(1, self.row)
        _words(row)[0, 0] = count
        self.write(_FILLED, row)

    def read(self, positions: NDArray[np.int64]) -> tuple[Rows, NDArray[np.bool_]]:
        """A row for each of the sorted positions, and which of them are there and whole."""
        rows, whole = np.empty(len(positions), self.row), np.zeros(len(positions), bool)
        if count := int(np.searchsorted(positions, self.capacity)):
            held, places = rows[:count], positions[:count] + _HEADER_ROWS
            with suppress(OSError):
                read_equal_records(self.path, places.tolist(), _words(held))
                whole[:count] = held["checksum"] == self._checksums(places, held)
        return rows, whole

    def write(self, positions: NDArray[np.int64], rows: Rows) -> None:
        places = positions[positions < self.capacity] + _HEADER_ROWS
        if not len(places):
            return
        held = rows[: len(places)]
        held["checksum"] = self._checksums(places, held)
        # Never created here, so that it cannot come back after its records were removed.
        with suppress(OSError), self.path.open("r+b", buffering=0) as file:
            for place, row in zip(places.tolist(), _words(held), strict=True):
                os.pwrite(file.fileno(), row.data, place * self.row.itemsize)

    def _checksums(self, places: NDArray[np.int64], rows: Rows) -> NDArray[np.uint64]:
        """A weighted sum, for all rows at once, which a hole or a row out of place also fails."""
        sums: NDArray[np.uint64] = _words(rows)[:, :-1] @ self._factors
        return sums + (places + 1).astype(np.uint64) * _ODD


def share_out(folder: Path, key: str, files: Sequence[FeatureFile]) -> None:
    """Erase the features of other keys, and fit the rest to the disk, with `files` served first."""
    with suppress(OSError):
        found = {}
        for path in folder.glob(f"*{SUFFIX}"):
            if path.name.endswith(f".{key}{SUFFIX}"):
                found[path] = path.stat()
            else:
                _discard(path)
        if not files and not found:
            return
        space = shutil.disk_usage(folder).free + sum(512 * f.st_blocks for f in found.values())
        room = min(MOST_BYTES, int(_SHARE_OF_FREE_SPACE * space))
        sizes = {path: status.st_size for path, status in found.items()}
        # The most complete first, so that two which cannot both fit do not take turns to shrink.
        for file in sorted(files, key=lambda file: -sizes.get(file.path, 0) / file.wanted_bytes):
            rows = min(room, file.wanted_bytes) // file.row.itemsize
            if rows > _HEADER_ROWS:
                room -= rows * file.row.itemsize
                if found.pop(file.path, None):
                    os.truncate(file.path, rows * file.row.itemsize)
                file.capacity = rows - _HEADER_ROWS
        for path, status in sorted(found.items(), key=lambda each: -each[1].st_mtime):
            if status.st_size <= room:
                room -= status.st_size
            else:
                _discard(path)


def erase_orphans(folder: Path) -> None:
    """Those whose records' file has gone. Call it after that file is erased, never before."""
    for path in folder.glob(f"*{SUFFIX}"):
        if not path.with_suffix("").with_suffix("").exists():
            path.unlink(missing_ok=True)


def erase_all(folder: Path) -> None:
    for path in folder.glob(f"*{SUFFIX}"):
        _discard(path)


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _words(rows: Rows) -> NDArray[np.uint64]:
    return rows.view("<u8").reshape(len(rows), -1)
