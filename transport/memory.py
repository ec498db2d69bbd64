"""What the link remembers of one peer across restarts: calls already heard, and bundles under way.

A call is named by the caller's *life* and a number that rises within it. A life is drawn at random
above the last one whenever the program starts, so a node restored from a backup does not repeat an
old name. A call is written down before it is acted on, and never admitted twice. Answers need no
record, because they are bound to a call that this very process named.
"""

from collections.abc import Callable
from typing import NamedTuple

from transport.bundle import BUNDLE_ID_BYTES
from transport.contact import Post
from transport.erasure import Layout
from transport.errors import TransportError
from transport.wire import CallId, Reader, varints

_FORMAT = 1
_LIFE_STEP = 1 << 22
_LIVES_KEPT = 256
_CALLS_BEFORE_LEAP = 4
BUNDLES_KEPT = 4
WORTH_A_SAVE_BYTES = 16_384  # sending a smaller bundle again costs less than an fsync for each


class Begun(NamedTuple):
    """How a bundle was cut, and where its next one-way push goes on from."""

    symbol_bytes: int
    first_place: int = 0
    group: int = 0
    step: int = 0


class Arriving(NamedTuple):
    """What it takes to place the symbols of a call that a restart has ended."""

    binding: bytes
    slot: int
    layout: Layout


class Memory:
    def __init__(self, post: Post, peer_id: bytes, random_bytes: Callable[[int], bytes]) -> None:
        self._post = post
        self._peer_id = peer_id
        self._random_bytes = random_bytes
        self._life = 0
        self._forgotten_up_to = 0
        self._newest_call: dict[int, int] = {}  # by the peer's life
        self.begun: dict[bytes, Begun] = {}
        self.arriving: Arriving | None = None
        self._calls_made = 0
        self._calls_unanswered: int | None = 0  # None once any has been answered
        if state := post.load_state(peer_id):
            self._load(state)
        self._saved = self._dump()

    def name_call(self, *, expects_answer: bool) -> CallId:
        # A backup so old that the peer has forgotten its lives must leap past them to be heard.
        leaps = (self._calls_unanswered or 0) >= _CALLS_BEFORE_LEAP
        if leaps or self._calls_made == 0:
            self._life += 1 + int.from_bytes(self._random_bytes(4)) % _LIFE_STEP
            self._life += leaps * _LIVES_KEPT * _LIFE_STEP
            self.save()
            self._calls_made = self._calls_unanswered = 0
        self._calls_made += 1
        if expects_answer and self._calls_unanswered is not None:
            self._calls_unanswered += 1
        return CallId(self._life, self._calls_made)

    def note_answer(self) -> None:
        self._calls_unanswered = None

    def admit(self, call: CallId) -> bool:
        """Whether the call is new. If it is, it has been durably recorded."""
        newest = self._newest_call.get(call.life)
        if call.life <= self._forgotten_up_to if newest is None else call.number <= newest:
            return False
        if newest is None and len(self._newest_call) >= _LIVES_KEPT:
            oldest = min(self._newest_call)
            del self._newest_call[oldest]
            self._forgotten_up_to = max(self._forgotten_up_to, oldest)
        self._newest_call[call.life] = call.number
        self.save()
        return True

    def note_begun(self, bundle_id: bytes, begun: Begun) -> None:
        """Only a hint, so it waits for the next save."""
        self.begun.pop(bundle_id, None)
        self.begun[bundle_id] = begun
        if len(self.begun) > BUNDLES_KEPT:
            del self.begun[next(iter(self.begun))]

    def note_arriving(self, arriving: Arriving) -> None:
        if arriving != self.arriving and arriving.layout.size >= WORTH_A_SAVE_BYTES:
            self.arriving = arriving
            self.save()

    def save(self) -> None:
        state = self._dump()
        if state != self._saved:
            self._post.save_state(self._peer_id, state)
            self._saved = state

    def _dump(self) -> bytes:
        parts = [varints(_FORMAT, self._life, self._forgotten_up_to, len(self._newest_call))]
        parts += [varints(*call) for call in self._newest_call.items()]
        parts.append(varints(len(self.begun)))
        parts += [bundle_id + varints(*begun) for bundle_id, begun in self.begun.items()]
        if self.arriving:
            binding, slot, layout = self.arriving
            parts += [varints(len(binding)), binding, layout.bundle_id]
            parts.append(varints(layout.size, layout.symbol_bytes, slot))
        return b"".join(parts)

    def _load(self, state: bytes) -> None:
        reader = Reader(state)
        try:
            if reader.varint() != _FORMAT:
                raise TransportError("a newer version of edge-agent wrote it")
            self._life, self._forgotten_up_to = reader.varint(), reader.varint()
            self._newest_call = {reader.varint(): reader.varint() for _ in range(reader.varint())}
            for _ in range(reader.varint()):
                bundle_id = reader.take(BUNDLE_ID_BYTES)
                self.begun[bundle_id] = Begun(*(reader.varint() for _ in Begun._fields))
            if not reader.at_end:
                binding = reader.take(reader.varint())
                layout = Layout(reader.take(BUNDLE_ID_BYTES), reader.varint(), reader.varint())
                self.arriving = Arriving(binding, reader.varint(), layout)
        except TransportError as error:
            raise TransportError(
                f"the link state of node {self._peer_id.hex()} cannot be read: {error}"
            ) from None
