"""Bundles that have partly arrived, kept on disk so that a transfer outlives any restart.

Each is one file of equal records: checksum (4) | position (4) | symbol. A record torn by a power
cut fails its checksum and is simply asked for again, so nothing here must be synced to be correct.
"""

import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from transport.erasure import Layout, Position, decode_block
from transport.wire import Gap, Needs

PARTIALS_PER_PEER = 4
_RECORD_HEADER_BYTES = 8
_SYNCS_PER_BUNDLE = 100
_LEAST_SYNC_BYTES = 16_384
_FOLDER_NAME = re.compile(r"[0-9a-f]{16}")
_NAME = re.compile(r"(\d+)-([0-9a-f]{16})-([1-9]\d*)-([1-9]\d*)\.part")


class Partial:
    """The symbols held of one bundle: at most enough to decode each block."""

    def __init__(self, path: Path, layout: Layout, durable: bool) -> None:
        self.path = path
        self.layout = layout
        self._durable = durable
        self._record_bytes = _RECORD_HEADER_BYTES + layout.symbol_bytes
        self._held: dict[int, dict[int, int]] = {}  # block, then place, to offset in the file
        self._end = 0
        self._synced = 0
        self._first_gap = 0
        self._horizon = 0
        self.symbols = 0
        if path.exists():
            self._scan()

    @property
    def whole(self) -> bool:
        return self.symbols == self.layout.symbols

    def add(self, position: Position, symbol: bytes) -> None:
        if not self._lacks(position):
            return
        body = position.pack().to_bytes(4) + symbol
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            written = os.pwrite(descriptor, zlib.crc32(body).to_bytes(4) + body, self._end)
        finally:
            os.close(descriptor)
        if written < self._record_bytes:
            raise OSError(f"no space is left for {self.path}")
        self._hold(position, self._end)
        self._end += self._record_bytes
        if self._end - self._synced > max(_LEAST_SYNC_BYTES, self.layout.size / _SYNCS_PER_BUNDLE):
            self.sync()

    def needs(self, most_gaps: int) -> Needs:
        while self._first_gap < self._horizon and not self._missing(self._first_gap):
            self._first_gap += 1
        gaps: dict[int, Gap] = {}
        for block in range(self._first_gap, self._horizon):
            if missing := self._missing(block):
                if len(gaps) == most_gaps:
                    return Needs(gaps, block, cut_short=True)
                gaps[block] = Gap(missing, max(self._held.get(block, ()), default=-1) + 1)
        return Needs(gaps, self._horizon, cut_short=False)

    def assemble(self) -> bytes:
        return b"".join(data for _, data in self.stretches())

    def stretches(self) -> Iterator[tuple[int, bytes]]:
        """The parts of the bundle that are known, in order, as offset and bytes."""
        if not self._held:
            return
        with self.path.open("rb") as file:
            for block in sorted(self._held):
                start, length = self.layout.span(block)
                symbols = self._read(file, block)
                if not self._missing(block):
                    yield start, decode_block(symbols)[:length]
                    continue
                for place in sorted(symbols):
                    if (offset := place * self.layout.symbol_bytes) < length:
                        yield start + offset, symbols[place][: length - offset]

    def sync(self) -> None:
        if self._durable and self._end > self._synced:
            _sync(self.path)
            if self._synced == 0:
                _sync(self.path.parent)
                _sync(self.path.parent.parent)  # The peer's folder may be as new as the file.
        self._synced = self._end

    def _missing(self, block: int) -> int:
        return self.layout.symbols_in(block) - len(self._held.get(block, ()))

    def _lacks(self, position: Position) -> bool:
        block, place = position
        return self._missing(block) > 0 and place not in self._held.get(block, ())

    def _hold(self, position: Position, offset: int) -> None:
        self._held.setdefault(position.block, {})[position.place] = offset
        self._horizon = max(self._horizon, position.block + 1)
        self.symbols += 1

    def _read(self, file: BinaryIO, block: int) -> dict[int, bytes]:
        size = self.layout.symbol_bytes
        return {
            place: os.pread(file.fileno(), size, offset + _RECORD_HEADER_BYTES).ljust(size, b"\0")
            for place, offset in self._held[block].items()
        }

    def _scan(self) -> None:
        with self.path.open("rb") as file:
            while len(record := file.read(self._record_bytes)) == self._record_bytes:
                position = Position.unpack(int.from_bytes(record[4:_RECORD_HEADER_BYTES]))
                if zlib.crc32(record[4:]) == int.from_bytes(record[:4]) and self._lacks(position):
                    self._hold(position, self._end)
                self._end += self._record_bytes


class Shelf:
    """A folder for each peer, holding the few partial bundles that it added to most recently."""

    def __init__(self, folder: Path, durable: bool = True) -> None:
        self._folder = folder
        self._durable = durable
        self._partials: dict[bytes, dict[bytes, Partial]] = {}  # least recently used first
        self._serial = 0  # orders the files after a restart, with no clock

    def partial(self, peer_id: bytes, layout: Layout) -> Partial:
        """What is held of a bundle, cut anew if the sender's symbol size has changed."""
        partials = self._of(peer_id)
        partial = partials.pop(layout.bundle_id, None)
        if partial is None or partial.layout != layout:
            while len(partials) >= PARTIALS_PER_PEER:
                self.discard(peer_id, next(iter(partials)))
            former, partial = partial, self._create(peer_id, layout)
            if former:
                try:
                    _recut(former, partial)
                finally:
                    former.path.unlink(missing_ok=True)
        partials[layout.bundle_id] = partial
        return partial

    def find(self, peer_id: bytes, layout: Layout) -> Partial | None:
        partial = self._of(peer_id).get(layout.bundle_id)
        return partial if partial and partial.layout == layout else None

    def senders(self) -> set[bytes]:
        """The peers that have a partial bundle here."""
        folders = {path.parent.name for path in self._folder.glob("*/*.part")}
        return {bytes.fromhex(name) for name in folders if _FOLDER_NAME.fullmatch(name)}

    def discard(self, peer_id: bytes, bundle_id: bytes) -> None:
        if partial := self._of(peer_id).pop(bundle_id, None):
            partial.path.unlink(missing_ok=True)

    def forget(self, peer_id: bytes) -> None:
        self._partials.pop(peer_id, None)
        shutil.rmtree(self._folder / peer_id.hex(), ignore_errors=True)

    def flush(self) -> None:
        for partials in self._partials.values():
            for partial in partials.values():
                partial.sync()

    def _create(self, peer_id: bytes, layout: Layout) -> Partial:
        folder = self._folder / peer_id.hex()
        folder.mkdir(parents=True, exist_ok=True)
        self._serial += 1
        name = f"{self._serial}-{layout.bundle_id.hex()}-{layout.size}-{layout.symbol_bytes}.part"
        return Partial(folder / name, layout, self._durable)

    def _of(self, peer_id: bytes) -> dict[bytes, Partial]:
        if peer_id not in self._partials:
            self._partials[peer_id] = self._load(self._folder / peer_id.hex())
        return self._partials[peer_id]

    def _load(self, folder: Path) -> dict[bytes, Partial]:
        names = (_NAME.fullmatch(path.name) for path in folder.glob("*.part"))
        partials: dict[bytes, Partial] = {}
        for name in sorted(filter(None, names), key=lambda name: int(name[1])):
            self._serial = max(self._serial, int(name[1]))
            layout = Layout(bytes.fromhex(name[2]), int(name[3]), int(name[4]))
            if layout.bundle_id in partials:  # a crash left this half re-cut
                (folder / name[0]).unlink()
            else:
                partials[layout.bundle_id] = Partial(folder / name[0], layout, self._durable)
        return partials


def _recut(former: Partial, partial: Partial) -> None:
    """Keep every new source symbol that lies wholly inside bytes already known."""
    layout = partial.layout
    if former.layout.size != layout.size:
        return
    size = layout.symbol_bytes
    known, end = b"", 0  # the unbroken run of bytes that ends at `end`
    for offset, data in former.stretches():
        known = known[-size:] + data if offset == end else data
        end = offset + len(data)
        start = end - len(known)
        last = layout.symbols if end == layout.size else end // size
        for number in range(-(-start // size), last):
            at = number * size - start
            position = Position(*divmod(number, layout.block_symbols))
            partial.add(position, known[at : at + size].ljust(size, b"\0"))
    partial.sync()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
