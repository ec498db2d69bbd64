"""The message inside a datagram, to bytes and back. docs/link.md has the format as a table."""

from dataclasses import dataclass
from typing import NamedTuple

from transport.bundle import BUNDLE_ID_BYTES, MAX_BUNDLE_BYTES
from transport.contact import (
    IP_UDP_HEADER_BYTES,
    MAX_DATAGRAM_BYTES,
    MIN_DATAGRAM_BYTES,
    USUAL_DATAGRAM_BYTES,
)
from transport.erasure import Layout, Position
from transport.errors import TransportError

# No datagram spends more than this on everything but its symbol.
HEADROOM_BYTES = 80
# Typical sizes on the air, without any symbol.
LONG_BYTES = IP_UDP_HEADER_BYTES + 51
SHORT_BYTES = IP_UDP_HEADER_BYTES + 24
FEEDBACK_BYTES = IP_UDP_HEADER_BYTES + 31
MOST_RECEIPTS = 64  # each costs its recipient a transaction
_SMALLEST_SYMBOL = (MIN_DATAGRAM_BYTES - HEADROOM_BYTES) // 2

_ASKS, _RECEIPTS, _REPORT, _NEEDS, _OFFER, _SYMBOL = (1 << bit for bit in range(6))
_RATE_UNIT_BPS = 100
_TICK_SECONDS = 0.02
_LEASE_UNIT_SECONDS = 0.1


class CallId(NamedTuple):
    life: int  # differs for each start of the caller's program
    number: int


class Opening(NamedTuple):
    """Names a call and gives its terms. A lease of zero asks for no answer."""

    call: CallId
    rate_bps: float
    round_trip: float | None
    datagram_bytes: int
    lease_seconds: float
    byte_allowance: int | None


class Gap(NamedTuple):
    """A block that lacks `missing` symbols, and holds none from place `unheld_from` on."""

    missing: int
    unheld_from: int


class Needs(NamedTuple):
    """Blocks below `horizon` are whole but for `gaps`. Later ones are empty, unless `cut_short`."""

    gaps: dict[int, Gap]
    horizon: int
    cut_short: bool


class Report(NamedTuple):
    """The newest datagram seen, how many came in all, and how long ago the newest came."""

    seen: int
    received: int
    delay: float
    slot: int = 0
    needs: Needs | None = None


class Cargo(NamedTuple):
    """An offer, a symbol or both. An offer ties a bundle to a slot for the rest of the call."""

    slot: int
    offer: Layout | None
    position: Position | None = None
    symbol: bytes = b""


@dataclass(slots=True)
class Message:
    number: int
    asks: bool = False
    opening: Opening | None = None
    receipts: tuple[bytes, ...] = ()
    report: Report | None = None
    cargo: Cargo | None = None


def varints(*values: int) -> bytes:
    """Unsigned LEB128."""
    out = bytearray()
    for value in values:
        while value > 0x7F:
            out.append(value & 0x7F | 0x80)
            value >>= 7
        out.append(value)
    return bytes(out)


class Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    @property
    def at_end(self) -> bool:
        return self._at == len(self._data)

    def varint(self) -> int:
        value = shift = 0
        while self._at < len(self._data) and shift < 63:
            byte = self._data[self._at]
            self._at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
            shift += 7
        raise TransportError("a number is cut short or too long")

    def take(self, length: int) -> bytes:
        if self._at + length > len(self._data):
            raise TransportError("a field is cut short")
        self._at += length
        return self._data[self._at - length : self._at]

    def rest(self) -> bytes:
        return self.take(len(self._data) - self._at)


def encode(message: Message) -> bytes:
    flags = _ASKS if message.asks else 0
    parts = [varints(message.number)]
    if message.opening:
        parts.append(_encode_opening(message.opening))
    if message.receipts:
        flags |= _RECEIPTS
        parts += [varints(len(message.receipts)), *message.receipts]
    if report := message.report:
        flags |= _REPORT
        parts.append(varints(report.seen, report.received, int(report.delay / _TICK_SECONDS)))
        if report.needs:
            flags |= _NEEDS
            parts += [varints(report.slot), _encode_needs(report.needs)]
    if cargo := message.cargo:
        parts.append(varints(cargo.slot))
        if cargo.offer:
            flags |= _OFFER
            parts += [cargo.offer.bundle_id, varints(cargo.offer.size)]
        if cargo.position:
            flags |= _SYMBOL
            parts += [varints(cargo.position.pack()), cargo.symbol]
        elif cargo.offer:
            parts.append(varints(cargo.offer.symbol_bytes))
    return bytes([flags]) + b"".join(parts)


def decode(data: bytes, *, opens: bool) -> Message:
    reader = Reader(data)
    flags = reader.take(1)[0]
    if flags >= 2 * _SYMBOL:
        raise TransportError("the message has parts that this version does not know")
    message = Message(reader.varint(), asks=bool(flags & _ASKS))
    if opens:
        message.opening = _decode_opening(reader)
    if flags & _RECEIPTS:
        if (count := reader.varint()) > MOST_RECEIPTS:
            raise TransportError(f"the message has more than {MOST_RECEIPTS} receipts")
        message.receipts = tuple(reader.take(BUNDLE_ID_BYTES) for _ in range(count))
    if flags & _REPORT:
        counts = reader.varint(), reader.varint(), reader.varint() * _TICK_SECONDS
        if flags & _NEEDS:
            message.report = Report(*counts, reader.varint(), _decode_needs(reader))
        else:
            message.report = Report(*counts)
    if flags & (_OFFER | _SYMBOL):
        message.cargo = _decode_cargo(reader, flags)
    if not reader.at_end:
        raise TransportError("the message has bytes left over")
    return message


def _encode_opening(opening: Opening) -> bytes:
    # Zero stands for "unknown", "usual" and "no limit". Rate and lease are rounded down.
    return varints(
        *opening.call,
        min(max(1, int(opening.rate_bps / _RATE_UNIT_BPS)), 2**28 - 1),
        0 if opening.round_trip is None else 1 + round(opening.round_trip / _TICK_SECONDS),
        0 if opening.datagram_bytes == USUAL_DATAGRAM_BYTES else opening.datagram_bytes,
        int(opening.lease_seconds / _LEASE_UNIT_SECONDS),
        0 if opening.byte_allowance is None else 1 + min(opening.byte_allowance, 2**34),
    )


def _decode_opening(reader: Reader) -> Opening:
    life, number, rate, round_trip, size, lease, allowance = (reader.varint() for _ in range(7))
    size = size or USUAL_DATAGRAM_BYTES
    if rate == 0 or not MIN_DATAGRAM_BYTES <= size <= MAX_DATAGRAM_BYTES:
        raise TransportError("the call's rate or datagram size is out of range")
    return Opening(
        CallId(life, number),
        rate * _RATE_UNIT_BPS,
        (round_trip - 1) * _TICK_SECONDS if round_trip else None,
        size,
        lease * _LEASE_UNIT_SECONDS,
        allowance - 1 if allowance else None,
    )


def _encode_needs(needs: Needs) -> bytes:
    values = [needs.horizon, 2 * len(needs.gaps) + needs.cut_short]
    for block, gap in needs.gaps.items():
        values += [needs.horizon - block, *gap]
    return varints(*values)


def _decode_needs(reader: Reader) -> Needs:
    horizon = reader.varint()
    count, cut_short = divmod(reader.varint(), 2)
    gaps = {}
    for _ in range(count):
        block = horizon - reader.varint()
        gaps[block] = Gap(reader.varint(), reader.varint())
    return Needs(gaps, horizon, bool(cut_short))


def _decode_cargo(reader: Reader, flags: int) -> Cargo:
    slot = reader.varint()
    bundle = (reader.take(BUNDLE_ID_BYTES), reader.varint()) if flags & _OFFER else None
    position = Position.unpack(reader.varint()) if flags & _SYMBOL else None
    symbol = reader.rest() if position else b""
    if bundle is None:
        return Cargo(slot, None, position, symbol)
    offer = Layout(*bundle, len(symbol) if position else reader.varint())
    if not 0 < offer.size <= MAX_BUNDLE_BYTES:
        raise TransportError("the offered bundle's size is out of range")
    smallest, largest = min(offer.size, _SMALLEST_SYMBOL), min(offer.size, MAX_DATAGRAM_BYTES)
    if not smallest <= offer.symbol_bytes <= largest:
        raise TransportError("the offered bundle's symbol size is out of range")
    return Cargo(slot, offer, position, symbol)
