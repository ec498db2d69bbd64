"""The bundle on its way to one peer: what the next datagram carries, and whether it asks."""

import math

from transport.contact import Post, Waiting
from transport.conversation import Conversation
from transport.erasure import Layout, Position
from transport.memory import BUNDLES_KEPT, WORTH_A_SAVE_BYTES, Begun, Memory
from transport.session import Session
from transport.symbols import Symbols
from transport.transfer import Push, Transfer
from transport.wire import HEADROOM_BYTES, SHORT_BYTES, Cargo, Message, Report

_SPARES_FROM_SYMBOLS = 12  # for smaller bundles, bytes matter more than a round trip
_LEAST_REPORT_SPACING = 8
_LEAST_REPORT_SECONDS = 0.01  # on a wired link, reports cost more in CPU than on the air
_ROOM_DATAGRAMS = 28
_LOSS_FOR_FULL_ROOM = 0.07
_BLIND_DATAGRAMS = 256


class Sending:
    """One bundle, going out in one conversation."""

    def __init__(self, symbols: Symbols, plan: Transfer | Push, conversation: Conversation) -> None:
        self.symbols = symbols
        self.layout = symbols.layout
        self.plan = plan
        self.conversation = conversation
        self.started = False
        self._session: Session | None = None
        self._slot = 0
        self._slot_known = False  # the receiver has the offer, so symbols can go without it
        self._offered = False
        self._unasked = 0
        self._asked_in_call = False
        self._fit_to_path()

    def next_position(self, now: float) -> Position | None:
        """None when nothing more can go until a report comes."""
        if isinstance(self.plan, Push):
            return self.plan.next_position()
        if self.plan.in_flight >= self._flight_limit:
            return None
        path = self.conversation.path
        closing = self.conversation.ends_at - now < 2 * path.timeout
        spares = closing or self.layout.symbols >= _SPARES_FROM_SYMBOLS
        return self.plan.next_position(path.loss if spares else 0)

    def load(self, message: Message, session: Session, position: Position | None) -> None:
        """Add a symbol to the message or, with no position, an offer that asks for a report."""
        if session is not self._session:
            self._session, self._slot = session, session.take_slot()
            self._slot_known = self._offered = self._asked_in_call = False
            if isinstance(self.plan, Transfer):
                self.plan.note_new_call()
        if position is None:
            message.cargo, message.asks = Cargo(self._slot, self.layout), True
            return
        offer = self.layout if message.opening or self._needs_offer() else None
        message.cargo = Cargo(self._slot, offer, position, self.symbols.at(position))
        message.asks = isinstance(self.plan, Transfer) and self._should_ask(self.plan, position)

    def note_sent(self, message: Message, cargo: Cargo) -> None:
        self._unasked = 0 if message.asks else self._unasked + 1
        self._asked_in_call |= message.asks
        self._offered |= cargo.offer is not None
        if isinstance(self.plan, Push):
            self.plan.note_sent()
        elif cargo.position:
            self.plan.note_sent(message.number, cargo.position)

    def note_report(self, session: Session, report: Report) -> None:
        self._fit_to_path()
        ours = session is self._session and report.slot == self._slot
        if ours and report.needs and isinstance(self.plan, Transfer):
            self._slot_known = True
            self.plan.note_needs(report.needs, report.seen)

    def _needs_offer(self) -> bool:
        """If a small bundle's only offer is lost, its symbols wait for the one in a probe."""
        if self._slot_known:
            return False
        is_small = self.layout.symbols < _SPARES_FROM_SYMBOLS
        return not (self._offered and is_small and self.conversation.path.is_clean)

    def _should_ask(self, transfer: Transfer, position: Position) -> bool:
        spacing = self._report_spacing
        if not self._asked_in_call and self.layout.symbols > spacing:
            return True  # for an early round trip, and to learn what is already there
        if transfer.in_flight > self._pipe + spacing:  # a report is overdue
            spacing /= _LEAST_REPORT_SPACING
        full = transfer.in_flight + 1 >= self._flight_limit
        return self._unasked + 1 >= spacing or full or transfer.is_last(position)

    def _fit_to_path(self) -> None:
        path = self.conversation.path
        # How many of these symbols leave before the first of them can be reported.
        self._pipe = pipe = path.pipe_bytes / (self.layout.symbol_bytes + SHORT_BYTES)
        soonest = _LEAST_REPORT_SECONDS / path.datagram_seconds
        self._report_spacing = max(_LEAST_REPORT_SPACING, pipe / 32, soonest)
        # The limit is all that a cut can waste, so only loss earns room to ride out lost reports.
        loss = path.feared_loss if self.conversation.heard_at > -math.inf else path.loss
        room = min(1, loss / _LOSS_FOR_FULL_ROOM) * max(_ROOM_DATAGRAMS, pipe / 3)
        limit = pipe + self._report_spacing + room
        blind = path.known_round_trip is None
        self._flight_limit = min(limit, _BLIND_DATAGRAMS) if blind else limit


class Sender:
    """Follows the outbox of one peer, and keeps interrupted transfers ready to resume."""

    def __init__(self, post: Post, peer_id: bytes, memory: Memory) -> None:
        self._post = post
        self._peer_id = peer_id
        self._memory = memory
        self._waiting: Waiting | None = None
        self._stale = True
        self._transfers: dict[bytes, Transfer] = {}
        self._just_pushed: bytes | None = None
        self.sending: Sending | None = None

    def look_again(self) -> None:
        self._stale = True

    def wake(self) -> None:
        """The owner has spoken, so even a bundle just pushed may go again."""
        self._stale = True
        self._just_pushed = None

    def choose(self, push: Conversation | None, two_way: Conversation | None) -> Sending | None:
        """Bring `sending` into line with the outbox and the open conversations."""
        if self._stale and (push or two_way):
            self._waiting = self._post.next_bundle(self._peer_id)
            self._stale = False
        waiting, sending = self._waiting, self.sending
        conversation = (
            push if push and waiting and waiting.bundle_id != self._just_pushed else two_way
        )
        if waiting is None or conversation is None:
            self.stop()
        elif not (
            sending
            and sending.conversation is conversation
            and sending.layout.bundle_id == waiting.bundle_id
        ):
            self.stop()
            self.sending = self._start(waiting, conversation)
        return self.sending

    def stop(self) -> None:
        if sending := self.sending:
            self.sending = None
            sending.symbols.release()
            sending.conversation.drop_question()
            if sending.started and isinstance(sending.plan, Push):
                self._memory.save()

    def note_sent(self, sending: Sending, message: Message, cargo: Cargo) -> None:
        sending.note_sent(message, cargo)
        layout, plan = sending.layout, sending.plan
        if isinstance(plan, Push):
            self._memory.note_begun(layout.bundle_id, plan.begun)
            self._transfers.pop(layout.bundle_id, None)
        if not sending.started:
            sending.started = True
            self._note_start(layout)
        if isinstance(plan, Push) and plan.next_position() is None:
            self.stop()
            self._stale, self._just_pushed = True, layout.bundle_id
            self._post.pushed(self._peer_id, layout.bundle_id)

    def note_receipt(self, bundle_id: bytes) -> None:
        self._post.acknowledged(self._peer_id, bundle_id)
        if self.sending and self.sending.layout.bundle_id == bundle_id:
            self.stop()
        self._transfers.pop(bundle_id, None)
        self._memory.begun.pop(bundle_id, None)
        self._stale = True

    def progress(self) -> tuple[bytes, int, int] | None:
        if self._waiting and (transfer := self._transfers.get(self._waiting.bundle_id)):
            return self._waiting.bundle_id, transfer.confirmed_bytes, self._waiting.size
        if self.sending:  # a push, of which nothing is ever confirmed
            return self.sending.layout.bundle_id, 0, self.sending.layout.size
        return None

    def _note_start(self, layout: Layout) -> None:
        begun = self._memory.begun.get(layout.bundle_id)
        if begun is None or begun.symbol_bytes != layout.symbol_bytes:
            self._memory.note_begun(layout.bundle_id, Begun(layout.symbol_bytes))
        if layout.size >= WORTH_A_SAVE_BYTES:
            self._memory.save()
        self._post.began(self._peer_id, layout.bundle_id)

    def _start(self, waiting: Waiting, conversation: Conversation) -> Sending:
        bundle_id = waiting.bundle_id
        largest = conversation.datagram_bytes - HEADROOM_BYTES
        layout = Layout.fit(bundle_id, waiting.size, largest)
        begun = self._memory.begun.get(bundle_id)
        resumed = begun is not None and layout.symbols > 1
        # Cutting anew loses the receiver's loose repair symbols, so keep any size that will do.
        if begun and layout.symbol_bytes / 3 <= begun.symbol_bytes <= largest:
            layout = Layout(bundle_id, waiting.size, begun.symbol_bytes)
        else:
            begun = Begun(layout.symbol_bytes)
        symbols = Symbols(self._post, layout)
        if conversation.one_way_loss is not None:
            return Sending(symbols, Push(layout, conversation.one_way_loss, begun), conversation)
        transfer = self._transfers.pop(bundle_id, None)
        if transfer is None or transfer.layout != layout:
            transfer = Transfer(layout, resumed=resumed)
        self._transfers[bundle_id] = transfer
        if len(self._transfers) > BUNDLES_KEPT:
            del self._transfers[next(iter(self._transfers))]
        return Sending(symbols, transfer, conversation)
