"""The symbols of a bundle that is being sent, read from the outbox and encoded as needed."""

from functools import lru_cache

from transport.contact import Post
from transport.erasure import INDEXES, Layout, Position, repair_symbols
from transport.errors import TransportError
from transport.transfer import INTERLEAVED_BLOCKS

_REPAIR_BATCH = 32
# A store may have to walk a value from its start to reach an offset, so reads must be few.
_READS_PER_BUNDLE = 32
_READS_KEPT = 3


class BundleGoneError(TransportError):
    """The bundle left the outbox while it was being sent."""


class Symbols:
    """Keeps the last few stretches that it read, and the last few blocks."""

    def __init__(self, post: Post, layout: Layout) -> None:
        self.layout = layout
        self._post = post
        blocks_per_read = 1 + layout.blocks // _READS_PER_BUNDLE
        self._read_bytes = blocks_per_read * layout.block_symbols * layout.symbol_bytes
        self._stretch = lru_cache(maxsize=_READS_KEPT)(self._read)
        self._source = lru_cache(maxsize=INTERLEAVED_BLOCKS)(self._cut)
        self._repairs = lru_cache(maxsize=INTERLEAVED_BLOCKS)(self._encode)

    def at(self, position: Position) -> bytes:
        block, place = position
        k, size = self.layout.symbols_in(block), self.layout.symbol_bytes
        if place < k:
            return self._source(block)[place * size : (place + 1) * size]
        count = min(INDEXES - k, ((place - k) // _REPAIR_BATCH + 1) * _REPAIR_BATCH)
        return self._repairs(block, count)[place - k]

    def release(self) -> None:
        """The last call. The caches refer back to this, so they would wait for the collector."""
        del self._stretch, self._source, self._repairs

    def _read(self, offset: int) -> bytes:
        layout = self.layout
        length = min(self._read_bytes, layout.size - offset)
        data = self._post.read(layout.bundle_id, offset, length)
        if len(data) != length:
            raise BundleGoneError(f"bundle {layout.bundle_id.hex()} has left the outbox")
        return data

    def _cut(self, block: int) -> bytes:
        layout = self.layout
        offset, length = layout.span(block)
        start = offset % self._read_bytes
        data = self._stretch(offset - start)[start : start + length]
        return data.ljust(layout.symbols_in(block) * layout.symbol_bytes, b"\0")

    def _encode(self, block: int, count: int) -> list[bytes]:
        return repair_symbols(self._source(block), self.layout.symbol_bytes, count)
