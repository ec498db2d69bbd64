"""Cutting a bundle into symbols, and the Reed-Solomon code that repairs their loss.

Symbols are grouped in blocks. A block of k source symbols has 256 symbols in all, the source ones
first, and any k of them give the block back.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

from pyeclib.ec_iface import ECDriver

INDEXES = 256
_BLOCK_SYMBOLS = 64  # decoding time grows with the cube of this
_FRAGMENT_HEADER_BYTES = 80
_ONE_WAY_FAILURE = 1e-3


class Position(NamedTuple):
    block: int
    place: int  # below INDEXES

    def pack(self) -> int:
        return self.block * INDEXES + self.place

    @classmethod
    def unpack(cls, packed: int) -> Self:
        return cls(*divmod(packed, INDEXES))


@dataclass(frozen=True)
class Layout:
    """How one bundle is cut. The last source symbol is padded with zeros."""

    bundle_id: bytes
    size: int
    symbol_bytes: int

    @classmethod
    def fit(cls, bundle_id: bytes, size: int, largest_symbol: int) -> Self:
        """The fewest symbols, with the least padding."""
        return cls(bundle_id, size, _divide_up(size, _divide_up(size, largest_symbol)))

    @cached_property
    def symbols(self) -> int:
        return _divide_up(self.size, self.symbol_bytes)

    @cached_property
    def blocks(self) -> int:
        return _divide_up(self.symbols, _BLOCK_SYMBOLS)

    @cached_property
    def block_symbols(self) -> int:
        """Source symbols in each block but the last, which may have fewer."""
        return _divide_up(self.symbols, self.blocks)

    def symbols_in(self, block: int) -> int:
        return min(self.block_symbols, self.symbols - block * self.block_symbols)

    def span(self, block: int) -> tuple[int, int]:
        """The offset and length of a block in the bundle."""
        full = self.block_symbols * self.symbol_bytes
        return block * full, min(full, self.size - block * full)


def repair_symbols(source: bytes, symbol_bytes: int, count: int) -> list[bytes]:
    """The first `count` repair symbols of a padded block. They do not depend on `count`."""
    k = len(source) // symbol_bytes
    return [fragment[_FRAGMENT_HEADER_BYTES:] for fragment in _driver(k, count).encode(source)[k:]]


def decode_block(symbols: Mapping[int, bytes]) -> bytes:
    """The padded block, from exactly k authentic symbols by place. A bad one goes unnoticed."""
    k = len(symbols)
    if max(symbols) < k:
        return b"".join(symbols[place] for place in range(k))
    headers = _fragment_headers(k, len(next(iter(symbols.values()))))
    fragments = [headers[place] + symbol for place, symbol in symbols.items()]
    return _driver(k, INDEXES - k).decode(fragments)


def one_way_symbols(layout: Layout, block: int, loss: float) -> int:
    """How many symbols of a block to send, so that one bundle in 1,000 fails at this loss."""
    return _enough_symbols(layout.symbols_in(block), loss, _ONE_WAY_FAILURE / layout.blocks)


def chance_of_fewer(needed: int, sent: int, loss: float) -> float:
    """The chance that fewer than `needed` of `sent` symbols arrive, if losses are independent."""
    return sum(
        math.comb(sent, arrived) * (1 - loss) ** arrived * loss ** (sent - arrived)
        for arrived in range(min(needed, sent + 1))
    )


@lru_cache(maxsize=256)
def _enough_symbols(k: int, loss: float, failure: float) -> int:
    for count in range(k, INDEXES + 1):
        if chance_of_fewer(k, count, loss) <= failure:
            return count
    # The code has no more symbols, so all are repeated: one is lost only if every copy is.
    copies = 2
    while chance_of_fewer(k, INDEXES, loss**copies) > failure:
        copies += 1 + copies // 8
    return copies * INDEXES


@lru_cache(maxsize=32)
def _driver(k: int, repairs: int) -> ECDriver:
    return ECDriver(k=k, m=repairs, ec_type="isa_l_rs_cauchy")


@lru_cache(maxsize=16)
def _fragment_headers(k: int, symbol_bytes: int) -> list[bytes]:
    # With checksums off, pyeclib's headers depend only on sizes, so they need not travel.
    fragments = _driver(k, INDEXES - k).encode(bytes(k * symbol_bytes))
    return [fragment[:_FRAGMENT_HEADER_BYTES] for fragment in fragments]


def _divide_up(total: int, part: int) -> int:
    return -(-total // part)
