"""Everything between this node and one peer: a datagram in, a datagram out."""

import math
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from transport import wire
from transport.channel import Channel
from transport.contact import IP_UDP_HEADER_BYTES, Address, Contact, Post
from transport.conversation import Call, Conversation, Lease
from transport.erasure import Position
from transport.errors import TransportError
from transport.memory import Memory
from transport.receiving import Receiver
from transport.sending import Sender, Sending
from transport.session import Session
from transport.shelf import Shelf
from transport.symbols import BundleGoneError
from transport.wire import Message

Send = Callable[[bytes, bytes, Address], bool]

RETRY_SECONDS = 1.0
_NEW_PUSH_SECONDS = 60.0
_RECEIPT_RESERVE_BYTES = 160  # of an allowance, so that what was sent can be acknowledged
_CONTROL_FIXED_BYTES = 88  # the most that a datagram of reports takes, without gaps and receipts
_MOST_GAPS = 48


class Turn(NamedTuple):
    """Who speaks next and when, with the bundle and the symbol to carry, if any."""

    due: float
    speaker: Conversation
    sending: Sending | None
    position: Position | None


class Peer:
    def __init__(
        self,
        peer_id: bytes,
        channel: Channel,
        memory: Memory,
        post: Post,
        shelf: Shelf,
        answers: Callable[[bytes], bool],
    ) -> None:
        self.peer_id = peer_id
        self.memory = memory
        self.rate_bps = math.inf  # as planned for the latest datagram
        self.sender = Sender(post, peer_id, memory)
        self._receiver = Receiver(post, shelf, peer_id, memory)
        self.channel = channel
        self._post = post
        self._answers = answers
        # Both outlive their contacts, because data is taken in at any time.
        self._call: Call | None = None
        self._lease: Lease | None = None
        self._live: list[Conversation] = []
        self._told_address: Address | None = None
        self._retry_at = -math.inf
        self.heard_at = -math.inf

    @property
    def in_contact(self) -> bool:
        return bool(self._live)

    def open(self, contact: Contact, now: float) -> None:
        call = self._call
        if not (call and call in self._live and now < call.ends_at and call.update(contact)):
            self.close()
            self._call = Call(contact, self.memory, now, call)
            self._live.append(self._call)
            self._told_address = None
            self.sender.wake()
        self._retry_at = -math.inf

    def close(self) -> None:
        self._end(self._call)

    def wake(self) -> None:
        self.sender.wake()
        self._retry_at = -math.inf

    def receive_long(self, datagram: bytes, address: Address, now: float) -> None:
        message = self._read(datagram, None)
        if message is None or (opening := message.opening) is None:
            return
        lease = self._lease
        if not (lease and lease.session and lease.session.call == opening.call):
            if self._post.peer(self.peer_id) is None:
                return
            if not self.memory.admit(opening.call):
                if message.cargo and message.cargo.offer:
                    self._receiver.salvage(message.cargo.offer, message.cargo)
                return
            lease = self._answer(opening, len(datagram) + IP_UDP_HEADER_BYTES, address, now)
        assert lease.session
        self._take(lease, lease.session, message, len(datagram), address, now)

    def receive_short(self, datagram: bytes, address: Address, now: float) -> bool:
        """False if the datagram is not this peer's."""
        known: list[tuple[Conversation, Session]] = []
        if self._lease and self._lease.session:
            known.append((self._lease, self._lease.session))
        if self._call:
            known += self._call.sessions
        for conversation, session in known:
            if message := self._read(datagram, session.inward):
                self._take(conversation, session, message, len(datagram), address, now)
                return True
        arriving = self.memory.arriving
        if arriving and (message := self._read(datagram, arriving.binding)):
            if message.cargo and message.cargo.slot == arriving.slot:
                self._receiver.salvage(arriving.layout, message.cargo)
            return True
        return False

    def transmit(self, now: float, send: Send) -> float:
        """Send what is due, and return when to be called next."""
        for conversation in [each for each in self._live if now >= each.ends_at]:
            self._end(conversation)
        wake_at = min((each.ends_at for each in self._live), default=math.inf)
        while turn := self._next_turn(now):
            if turn.due > now:
                return min(wake_at, turn.due)
            try:
                sent = self._speak(turn, now, send)
            except BundleGoneError:
                self.sender.look_again()
                sent = False
            if not sent:
                self._retry_at = now + RETRY_SECONDS
        return wake_at

    def _end(self, conversation: Conversation | None) -> None:
        if conversation in self._live:
            self._live.remove(conversation)
            if self.sender.sending and self.sender.sending.conversation is conversation:
                self.sender.stop()

    def _answer(self, opening: wire.Opening, size: int, address: Address, now: float) -> Lease:
        lease = self._lease
        # A push is many calls with no lease, so only a pause tells one push from the next.
        pause = 0 if opening.lease_seconds else _NEW_PUSH_SECONDS
        if lease is None or now >= lease.ends_at + pause:
            self._told_address = None
        if lease is None or not lease.suits(opening, now):
            self._end(lease)
            lease = self._lease = Lease(opening, address, now, lease.path if lease else None)
        lease.begin(opening, size, now)
        if now >= lease.ends_at or not self._answers(self.peer_id):
            self._end(lease)
        elif lease not in self._live:
            self._live.append(lease)
        self.sender.look_again()
        self._retry_at = -math.inf
        return lease

    def _read(self, datagram: bytes, bound_to: bytes | None) -> Message | None:
        plain = self.channel.open(datagram, bound_to)
        try:
            return None if plain is None else wire.decode(plain, opens=bound_to is None)
        except TransportError:
            return None

    def _take(
        self,
        conversation: Conversation,
        session: Session,
        message: Message,
        length: int,
        address: Address,
        now: float,
    ) -> None:
        advance = message.number - session.newest
        if not session.accept(message.number, now):
            return
        size = length + IP_UDP_HEADER_BYTES
        # Datagrams that were lost on the way have used the allowance too.
        conversation.note_heard(message, size * max(advance, 0), now)
        if advance > 0:
            self.heard_at = now
            self._note_source(conversation, address, message.report)
            if message.report:
                conversation.note_report(session, message.report, size, now)
                if self.sender.sending:
                    self.sender.sending.note_report(session, message.report)
        for bundle_id in message.receipts:
            self.sender.note_receipt(bundle_id)
        cargo, receiver = message.cargo, self._receiver
        if cargo and not receiver.take(session, cargo, message.asks, now):
            return
        if message.asks or (cargo and receiver.behind):
            conversation.report_due = True
        if isinstance(conversation, Call) and advance > 0:
            conversation.expects_more = bool(cargo and receiver.is_arriving(session, cargo.slot))

    def _note_source(
        self, conversation: Conversation, source: Address, report: wire.Report | None
    ) -> None:
        address = conversation.address
        if isinstance(conversation, Lease):
            conversation.note_source(source, report)
            address = (conversation.on_trial and self._post.known_address(self.peer_id)) or source
            if address == source:
                conversation.end_trial()
        if address != self._told_address:
            self._post.heard(self.peer_id, address)
            self._told_address = address

    def _next_turn(self, now: float) -> Turn | None:
        push = next((each for each in self._live if each.one_way_loss is not None), None)
        # Being called shows that the peer is there, so a lease comes before a call of our own.
        two_way = next((each for each in self._live if each is self._lease), None) or next(
            (each for each in self._live if each is not push), None
        )
        sending = self.sender.choose(push, two_way)
        best = None
        for speaker in self._live:
            if speaker.spent:
                continue
            owes = speaker.report_due or (speaker is two_way and bool(self._receiver.receipts))
            carried, position = None, None
            cargo_waits = sending is not None and sending.conversation is speaker
            if sending and cargo_waits and speaker.takes_cargo:
                position = sending.next_position(now)
                due = -math.inf if position else speaker.probe_at(sending.layout.symbols)
                carried = sending if due <= now else None
            else:
                due = math.inf if speaker.full else speaker.hello_at(cargo_waits=cargo_waits)
            due = max(-math.inf if owes else due, speaker.path.free_at, self._retry_at)
            if best is None or due < best.due:
                best = Turn(due, speaker, carried, position)
        return best

    def _speak(self, turn: Turn, now: float, send: Send) -> bool:
        """False if the gate refused. Nothing is then counted as sent."""
        _, speaker, sending, position = turn
        session = speaker.prepare(now)
        if heralds := self.channel.heralds(speaker, session):
            return self._herald(speaker, heralds, now, send)
        message = self._control(speaker, session, now)
        if sending:
            sending.load(message, session, position)
        else:
            message.asks = speaker.wants_answer(now)
        datagram = self._seal(message, session)
        if len(datagram) > speaker.datagram_bytes:  # the cargo waits for the next one
            message.cargo, message.asks = None, False
            datagram = self._seal(message, session)
        size = len(datagram) + IP_UDP_HEADER_BYTES
        answered = message.cargo and speaker.one_way_loss is None
        if not speaker.fits(size, now, _RECEIPT_RESERVE_BYTES if answered else 0):
            speaker.full = True
            speaker.spent = message.cargo is None
            return True
        if not self._emit(speaker, datagram, send):
            return False
        speaker.note_sent(message, size, now)
        for bundle_id in message.receipts:
            del self._receiver.receipts[bundle_id]
        if sending and message.cargo:
            self.sender.note_sent(sending, message, message.cargo)
        return True

    def _herald(self, speaker: Conversation, heralds: deque[bytes], now: float, send: Send) -> bool:
        size = len(heralds[0]) + IP_UDP_HEADER_BYTES
        if not speaker.fits(size, now):
            heralds.clear()
            return True
        if not self._emit(speaker, heralds[0], send):
            return False
        heralds.popleft()
        speaker.spend(size, now)
        return True

    def _emit(self, speaker: Conversation, datagram: bytes, send: Send) -> bool:
        self.rate_bps = speaker.path.planned_bps
        return send(self.peer_id, datagram, speaker.address)

    def _control(self, speaker: Conversation, session: Session, now: float) -> Message:
        message = Message(session.next_number, opening=speaker.opening(now))
        room = speaker.datagram_bytes - _CONTROL_FIXED_BYTES
        if speaker.one_way_loss is None:
            message.receipts = tuple(islice(self._receiver.receipts, room // 32))
        if speaker.report_due and session.newest >= 0:
            message.report = self._receiver.report(session, min(room // 8, _MOST_GAPS), now)
        return message

    def _seal(self, message: Message, session: Session) -> bytes:
        return self.channel.seal(wire.encode(message), None if message.opening else session.outward)
