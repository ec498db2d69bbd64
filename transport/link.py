"""The link protocol, with no sockets, clock or threads: datagrams and `now` are passed in.

Call `transmit` after anything else, and again at the time that it returns. docs/link.md describes
the protocol.
"""

import math
import os
from collections.abc import Callable

from transport.channel import Channel, read_herald
from transport.cipher import SHORT_HEADER_BYTES, long_sender, short_header
from transport.contact import (
    IP_UDP_HEADER_BYTES,
    Address,
    Contact,
    Post,
    Waiting,
    choose_datagram_bytes,
)
from transport.erasure import Layout, one_way_symbols
from transport.errors import TransportError
from transport.identity import Identity
from transport.memory import Memory
from transport.peer import RETRY_SECONDS, Peer, Send
from transport.shelf import Shelf
from transport.wire import FEEDBACK_BYTES, HEADROOM_BYTES, LONG_BYTES, SHORT_BYTES

__all__ = [
    "IP_UDP_HEADER_BYTES",
    "Address",
    "Contact",
    "Link",
    "Post",
    "Send",
    "Waiting",
    "airtime_bytes",
]

_SYMBOLS_PER_REPORT = 8


class Link:
    """`answers(peer_id)` says whether this end may reply to a peer that calls it."""

    def __init__(
        self,
        identity: Identity,
        post: Post,
        shelf: Shelf,
        *,
        answers: Callable[[bytes], bool],
        random_bytes: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self._identity = identity
        self._post = post
        self._shelf = shelf
        self._answers = answers
        self._random_bytes = random_bytes
        self._peers: dict[bytes, Peer] = {}
        self._by_short_header: dict[bytes, list[Peer]] = {}
        self._due: dict[bytes, float] = {}
        # Those whose short datagrams may still be in flight from before this start.
        self._interrupted = {short_header(peer_id): peer_id for peer_id in shelf.senders()}

    def open(self, peer_id: bytes, contact: Contact, now: float) -> None:
        """Call a peer. Opening again updates the contact, and costs nothing if it is the same."""
        peer = self._peer(peer_id)
        if peer is None:
            raise TransportError(f"node {peer_id.hex()} is not enrolled, or has been revoked")
        peer.open(contact, now)
        self._due[peer_id] = -math.inf

    def close(self, peer_id: bytes) -> None:
        """End the contact that this end opened. Nothing is sent, and data is still taken in."""
        if peer := self._peers.get(peer_id):
            peer.close()
            self._due[peer_id] = -math.inf

    def wake(self, peer_id: bytes) -> None:
        """The outbox has changed, or the gate has opened."""
        if peer := self._peers.get(peer_id):
            peer.wake()
            self._due[peer_id] = -math.inf

    def rekey(self, identity: Identity) -> None:
        """This node's keys have changed, or a peer's have by another carrier."""
        self._identity = identity
        for peer in self._peers.values():
            peer.channel.rekey(identity)

    def forget(self, peer_id: bytes) -> None:
        """Drop a revoked peer's keys, contacts and partial bundles."""
        if peer := self._peers.pop(peer_id, None):
            self._by_short_header[short_header(peer_id)].remove(peer)
        self._due.pop(peer_id, None)
        self._shelf.forget(peer_id)

    def receive(self, datagram: bytes, address: Address, now: float) -> None:
        """Take in any datagram. Whatever is not fresh and from a member is ignored."""
        if heralded := read_herald(datagram):
            if peer := self._peer(heralded[0]):
                peer.channel.hear(heralded[1])
            return
        if peer_id := long_sender(datagram):
            if peer := self._peer(peer_id):
                self._due[peer_id] = -math.inf
                peer.receive_long(datagram, address, now)
            return
        header = datagram[:SHORT_HEADER_BYTES]
        if peer_id := self._interrupted.pop(header, None):
            self._peer(peer_id)
        for peer in self._by_short_header.get(header, ()):
            self._due[peer.peer_id] = -math.inf
            if peer.receive_short(datagram, address, now):
                return

    def transmit(self, now: float, send: Send) -> float | None:
        """Pass what is due to `send`, and return when to be called next, if ever."""
        for peer_id in [peer_id for peer_id, due in self._due.items() if due <= now]:
            # The post or the gate may call `wake` or `forget` meanwhile, or may raise.
            self._due.pop(peer_id, None)
            due = now + RETRY_SECONDS
            try:
                peer = self._peers.get(peer_id)
                due = peer.transmit(now, send) if peer else math.inf
            finally:
                if due < math.inf and peer_id in self._peers:
                    self._due.setdefault(peer_id, due)
        return max(now, min(self._due.values())) if self._due else None

    def in_contact(self) -> set[bytes]:
        """The peers that this end is calling or may answer, as of the last `transmit`."""
        return {peer_id for peer_id, peer in self._peers.items() if peer.in_contact}

    def rate_bps(self, peer_id: bytes) -> float:
        """From inside `send`: the planned rate of the contact that the datagram belongs to."""
        peer = self._peers.get(peer_id)
        return peer.rate_bps if peer else math.inf

    def heard_at(self, peer_id: bytes) -> float:
        """When fresh traffic last came from the peer, or -inf if none has since this start."""
        peer = self._peers.get(peer_id)
        return peer.heard_at if peer else -math.inf

    def progress(self, peer_id: bytes) -> tuple[bytes, int, int] | None:
        """The bundle being sent, how many bytes of it the peer has confirmed, and its size."""
        peer = self._peers.get(peer_id)
        return peer.sender.progress() if peer else None

    def flush(self) -> None:
        """Make partial transfers durable, before a shutdown."""
        self._shelf.flush()
        for peer in self._peers.values():
            peer.memory.save()

    def _peer(self, peer_id: bytes) -> Peer | None:
        if peer_id not in self._peers and (public := self._post.peer(peer_id)):
            channel = Channel(self._identity, public, self._post)
            memory = Memory(self._post, peer_id, self._random_bytes)
            peer = Peer(peer_id, channel, memory, self._post, self._shelf, self._answers)
            self._peers[peer_id] = peer
            self._by_short_header.setdefault(short_header(peer_id), []).append(peer)
        return self._peers.get(peer_id)


def airtime_bytes(size: int, rate_bps: float, one_way_loss: float | None = None) -> int:
    """Bytes on the air for a bundle, with all headers, and with its receipt if nothing is lost."""
    datagram_bytes = choose_datagram_bytes(rate_bps, one_way=one_way_loss is not None)
    layout = Layout.fit(b"", max(size, 1), datagram_bytes - HEADROOM_BYTES)
    if one_way_loss is not None:
        last = layout.blocks - 1
        symbols = last * one_way_symbols(layout, 0, one_way_loss)
        symbols += one_way_symbols(layout, last, one_way_loss)
        return symbols * (layout.symbol_bytes + LONG_BYTES)
    long = min(layout.symbols, _SYMBOLS_PER_REPORT)
    headers = long * LONG_BYTES + (layout.symbols - long) * SHORT_BYTES
    feedback = (1 + layout.symbols // _SYMBOLS_PER_REPORT) * FEEDBACK_BYTES
    return layout.symbols * layout.symbol_bytes + headers + feedback
