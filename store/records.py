"""Records on disk, and the hashes by which they are known for ever.

A record file holds the records end to end, then each one's offset and the last one's end, as
little-endian 64-bit numbers. Reads go to the file, so memory does not grow with its size.
"""

import errno
import mmap
import os
import struct
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, repeat
from pathlib import Path

from store.files import replacing
from store.transaction import Transaction

_BOUNDS = struct.Struct("<2Q")
_OFFSET = struct.Struct("<Q")
_HASHES_PER_QUERY = 10_000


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


def read_equal_records(path: Path, positions: Sequence[int], into: memoryview) -> None:
    """Fill `into` from a file whose records are all one size, with one call a record."""
    size = len(into) // len(positions)
    slots = [(into[start : start + size],) for start in range(0, len(into), size)]
    with path.open("rb", buffering=0) as file:
        offsets = [position * size for position in positions]
        if sum(map(os.preadv, repeat(file.fileno()), slots, offsets)) < len(into):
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
    found = {}
    for start in range(0, len(hashes), _HASHES_PER_QUERY):
        some = tuple(hashes[start : start + _HASHES_PER_QUERY])
        query = f"SELECT * FROM record_hashes WHERE hash IN ({','.join('?' * len(some))})"
        for digest, block_id, position in tx.connection.exec_driver_sql(query, some):
            found[digest] = block_id, position
    return found


def remember(tx: Transaction, block_id: int, hashes: Sequence[bytes]) -> None:
    """Note that these records now make up a block."""
    # Sorted, the inserts walk the index once instead of leaping about in it.
    rows = sorted((digest, block_id, position) for position, digest in enumerate(hashes))
    tx.connection.exec_driver_sql("INSERT OR REPLACE INTO record_hashes VALUES (?, ?, ?)", rows)
