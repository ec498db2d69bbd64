"""The link's keys for one peer, while either end rotates its own.

Each end seals with its own newest key, for the peer's newest that it knows. It opens with any key
of its own that the peer may still be using, but only ever from the peer's newest. So a peer that is
behind understands nothing, and is sent heralds until it is heard using the newest key:

    herald: 2 (1) | sender id (8) | whole successions, or half of one

A herald is not encrypted and gets no answer. The successions in it prove themselves.
"""

from collections import deque
from contextlib import suppress

from transport.cipher import Cipher
from transport.contact import Post
from transport.conversation import Call, Conversation
from transport.errors import TransportError
from transport.identity import NODE_ID_BYTES, Identity, PublicIdentity
from transport.lineage import SUCCESSION_BYTES, Lineage
from transport.rotation import openers
from transport.session import Session

_HERALD = b"\x02"
_HEADER_BYTES = len(_HERALD) + NODE_ID_BYTES
_HALF_BYTES = SUCCESSION_BYTES // 2
_EARLY_TURNS, _TURNS_APART = (0, 1, 2, 4, 8), 16  # in datagrams since a contact began
_COPIES_BEFORE_A_PUSH = 4
_CALLS_BEFORE_DOUBT = 4


def herald(node_id: bytes, successions: bytes) -> bytes:
    return _HERALD + node_id + successions


def read_herald(data: bytes) -> tuple[bytes, bytes] | None:
    """The id that it claims and its successions, or None for anything else."""
    if data.startswith(_HERALD) and len(data) > _HEADER_BYTES:
        return data[len(_HERALD) : _HEADER_BYTES], data[_HEADER_BYTES:]
    return None


class Channel:
    def __init__(self, identity: Identity, peer: PublicIdentity, post: Post) -> None:
        self._peer = peer
        self._post = post
        self._half = b""
        self._speaker: Conversation | None = None
        self._spoken = 0
        self._turn: tuple[Session, int] | None = None
        self._unanswered_calls = 0
        self._heralds: deque[bytes] = deque()
        self._identity, self._own = identity, Lineage.of(identity)
        self._ciphers = self._derive()

    def rekey(self, identity: Identity) -> None:
        """Either end's keys may have changed. They are looked up when next needed."""
        self._identity, self._own = identity, Lineage.of(identity)
        self._ciphers = {}

    def seal(self, plain: bytes, bound_to: bytes | None) -> bytes:
        return self._usable()[self._own.generation].seal(plain, bound_to)

    def open(self, datagram: bytes, bound_to: bytes | None) -> bytes | None:
        ciphers = self._usable()
        for generation, cipher in ciphers.items():
            if (plain := cipher.open(datagram, bound_to)) is not None:
                self._unanswered_calls = 0
                if generation > self._followed:
                    self._post.note_followed(self._peer.node_id, generation)
                    self._ciphers = {}
                return plain
        return None

    def hear(self, successions: bytes) -> None:
        if len(successions) == _HALF_BYTES:
            successions, self._half = self._half + successions, successions
        with suppress(TransportError):
            if self._post.follow(self._peer.node_id, successions):
                self._ciphers = {}

    def heralds(self, speaker: Conversation, session: Session) -> deque[bytes]:
        """What should go before the session's next datagram. The caller removes what it sends."""
        if self._own.generation and self._turn != (session, session.next_number):
            self._turn = session, session.next_number
            self._heralds = deque(self._due(speaker, is_new_call=session.next_number == 0))
        return self._heralds

    def _due(self, speaker: Conversation, *, is_new_call: bool) -> list[bytes]:
        self._usable()
        spoken = self._spoken = self._spoken + 1 if speaker is self._speaker else 0
        self._speaker, start, copies = speaker, self._followed, 1
        due = spoken in _EARLY_TURNS or spoken % _TURNS_APART == 0
        if speaker.one_way_loss is not None:
            copies = 1 if spoken else _COPIES_BEFORE_A_PUSH
        elif is_new_call:
            due = True
            calls = self._unanswered_calls = self._unanswered_calls + isinstance(speaker, Call)
            # A peer that was restored from a backup has forgotten keys that it once followed.
            if calls >= _CALLS_BEFORE_DOUBT and calls.bit_count() == 1:
                start = 0
        if not due:
            return []
        chain, room = self._own.between(start), speaker.datagram_bytes - _HEADER_BYTES
        size = room - room % SUCCESSION_BYTES or _HALF_BYTES
        pieces = (chain[at : at + size] for at in range(0, len(chain), size))
        return [herald(self._own.first.node_id, piece) for piece in pieces] * copies

    def _usable(self) -> dict[int, Cipher]:
        if not self._ciphers:
            self._peer = self._post.peer(self._peer.node_id) or self._peer
            self._ciphers = self._derive()
        return self._ciphers

    def _derive(self) -> dict[int, Cipher]:
        """Not for a key that the peer has left: whoever has a copy of it could pose as the peer."""
        newest = self._own.generation
        self._followed = newest and min(newest, self._post.followed(self._peer.node_id))
        return {
            generation: Cipher(opener, self._peer)
            for generation, opener in openers(self._identity).items()
            if generation >= self._followed
        }
