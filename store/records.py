"""Records on disk, and the hashes by which they are known for ever.

A record file holds the records end to end, then each one's offset and the last one's end, as
little-endian 64-bit numbers. Reads go to the file, so memory does not grow with its size.
"""

import errno
import mmap
import os
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy from numpy.typing import NDArray

from store.files import replacing
from store.transaction import Transaction

_BOUNDS = struct.Struct("<2Q")
_OFFSET = struct.Struct("<Q")
_HASHES_PER_QUERY = 2000


def write_records(path: Path, records: Iterable[bytes], *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        sizes = array("Q", map(file.write, records))
        file.writelines(map(_OFFSET.pack, accumulate(sizes, initial=0)))


def read_records(path: Path, positions: Iterable[int]) -> list[bytes]:
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        last = os.fstat(descriptor).st_size - _OFFSET.size
        (table,) = _OFFSET.unpack(os.pread(descriptor, _OFFSET.size, last))
        bounds = (
            _BOUNDS.unpack(os.pread(descriptor, _BOUNDS.size, table + position * _OFFSET.size))
            for position in positions
        )
        return [os.pread(descriptor, end - start, start) for start, end in bounds]


def read_equal_records(path: Path, positions: Sequence[int], *fields: NDArray[Any]) -> None:
    """From a file whose records are all one size, fill a row of each of the fields' arrays."""
    total = sum(field.nbytes for field in fields)
    size = total // len(positions)
    offsets = [position * size for position in positions]
    with path.open("rb", buffering=0) as file:
        if sum(map(os.preadv, repeat(file.fileno()), zip(*fields, strict=True), offsets)) < total:
            raise _cut_short(path)


def map_records(path: Path, size: int) -> mmap.mmap:
    """The first `size` bytes. Whatever is read of them stays in memory while the map does."""
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < size:
            raise _cut_short(path)
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)


def _cut_short(path: Path) -> OSError:
    return OSError(errno.EIO, "the file has been cut short", str(path))


def locate(tx: Transaction, hashes: Sequence[bytes]) -> dict[bytes, tuple[int, int]]:
    """The block and position of each hash that has been seen before."""
    found: dict[bytes, tuple[int, int]] = {}
    for indices in _in_index_order(hashes):
        query = f"SELECT * FROM record_hashes WHERE hash IN ({','.join('?' * len(indices))})"
        rows = tx.connection.exec_driver_sql(query, tuple(hashes[index] for index in indices))
        found |= {digest: (block_id, position) for digest, block_id, position in rows.all()}
    return found


def remember(tx: Transaction, block_id: int, hashes: Sequence[bytes]) -> None:
    """Note that these records now make up a block."""
    for positions in _in_index_order(hashes):
        rows = ",".join(["(?, ?, ?)"] * len(positions))
        values = [each for at in positions for each in (hashes[at], block_id, at)]
        query = f"INSERT OR REPLACE INTO record_hashes VALUES {rows}"
        tx.connection.exec_driver_sql(query, tuple(values))


def _in_index_order(hashes: Sequence[bytes]) -> Iterator[list[int]]:
    """Indices, a query's worth at a time, that walk the table once instead of leaping about."""
    order = np.array(hashes, "S8").view(">u8").argsort()
    for start in range(0, len(order), _HASHES_PER_QUERY):
        yield order[start : start + _HASHES_PER_QUERY].tolist()
