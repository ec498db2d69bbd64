from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transport import wire
from transport.bundle import MAX_BUNDLE_BYTES
from transport.cipher import Cipher
from transport.erasure import Layout, Position
from transport.errors import TransportError
from transport.identity import Identity

ID = b"bundleid"
CARGOES = [
    None,
    wire.Cargo(3, Layout(ID, 5000, 40)),
    wire.Cargo(3, Layout(ID, 5000, 40), Position(0, 0), bytes(40)),
    wire.Cargo(3, None, Position(1, 255), bytes(40)),
]


@pytest.mark.parametrize("cargo", CARGOES)
@pytest.mark.parametrize(
    "opening", [None, wire.Opening(wire.CallId(2**30, 7), 9600, 1.5, 300, 1200, 0)]
)
def test_messages_survive_the_wire(cargo, opening):
    needs = wire.Needs({2: wire.Gap(64, 0), 300: wire.Gap(1, 256)}, 301, cut_short=True)
    message = wire.Message(999, True, opening, (ID, ID), wire.Report(5, 4, 0.5, 1, needs), cargo)
    assert wire.decode(wire.encode(message), opens=opening is not None) == message


def test_the_largest_header_fits_the_headroom():
    opening = wire.Opening(wire.CallId(2**48, 2**27), 1e12, 300, 65_000, 3900, 2**60)
    layout = Layout(ID, MAX_BUNDLE_BYTES, 48)
    cargo = wire.Cargo(16_000, layout, Position(layout.blocks - 1, 255), bytes(48))
    cipher = Cipher(Identity.generate().opener, Identity.generate().public)
    datagram = cipher.seal(wire.encode(wire.Message(2**27, True, opening, cargo=cargo)), None)
    assert len(datagram) - 48 <= wire.HEADROOM_BYTES


@pytest.mark.parametrize(
    ("size", "symbol_bytes"), [(0, 0), (MAX_BUNDLE_BYTES + 1, 1000), (10**9, 1), (10, 11)]
)
def test_impossible_offers_are_refused(size, symbol_bytes):
    data = wire.encode(wire.Message(0, cargo=wire.Cargo(0, Layout(ID, size, symbol_bytes))))
    with pytest.raises(TransportError, match="out of range"):
        wire.decode(data, opens=False)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 63), st.binary(max_size=40), st.booleans())
def test_any_bytes_are_refused_or_give_a_message_that_can_be_written(flags, rest, opens):
    message = None
    with suppress(TransportError):
        message = wire.decode(bytes([flags]) + rest, opens=opens)
    if message:
        again = wire.decode(wire.encode(message), opens=opens)
        assert (again.number, again.cargo) == (message.number, message.cargo)
