"""Bundles arriving from one peer: shelving symbols, delivering, and owing receipts."""

import logging
import math
from contextlib import suppress

from transport.bundle import bundle_id
from transport.contact import Post
from transport.erasure import Layout, decode_block
from transport.errors import NewerFormatError
from transport.memory import Arriving, Memory
from transport.session import Session
from transport.shelf import Shelf
from transport.wire import Cargo, Needs, Report

_RECEIPTS_KEPT = 16
_PAUSE_SECONDS = 10.0

log = logging.getLogger(__name__)


class Receiver:
    def __init__(self, post: Post, shelf: Shelf, peer_id: bytes, memory: Memory) -> None:
        self._memory = memory
        self._post = post
        self._shelf = shelf
        self._peer_id = peer_id
        self._delivered: dict[bytes, None] = {}
        self._too_new: dict[bytes, None] = {}
        self._paused_until = -math.inf
        self.receipts: dict[bytes, None] = {}  # owed, oldest first
        self.behind = False  # a report now would stop the sender from repeating itself

    def take(self, session: Session, cargo: Cargo, asks: bool, now: float) -> bool:
        """False if the cargo cannot be stored. The sender then hears nothing, and backs off."""
        self.behind = False
        layout = session.slots.get(cargo.slot, cargo.offer)
        if now < self._paused_until or (layout and layout.bundle_id in self._too_new):
            return False
        # Pausing first, and lifting it on success, covers whatever the store may raise too.
        self._paused_until = now + _PAUSE_SECONDS
        try:
            stored = self._take(session, cargo, asks)
        except OSError as error:
            log.warning("cannot store a bundle from node %s: %s", self._peer_id.hex(), error)
            return False
        except NewerFormatError:
            _remember(self._too_new, session.slots[cargo.slot].bundle_id)
            self._paused_until = -math.inf
            return False
        if stored:
            self._paused_until = -math.inf
        return stored

    def salvage(self, layout: Layout, cargo: Cargo) -> None:
        """Keep a symbol from a call that has ended, such as one in flight during a restart.

        It may be a replay, so it can only fill a gap in a bundle that a fresh call began.
        """
        with suppress(OSError):
            partial = self._shelf.find(self._peer_id, layout)
            if partial and cargo.position and _fits(cargo, layout):
                partial.add(cargo.position, cargo.symbol)

    def is_arriving(self, session: Session, slot: int) -> bool:
        layout = session.slots.get(slot)
        return layout is None or layout.bundle_id not in self._delivered

    def report(self, session: Session, most_gaps: int, now: float) -> Report:
        report = session.report(now)
        slot = max(session.slots, default=None)
        if slot is None or not self.is_arriving(session, slot):
            return report
        partial = self._shelf.find(self._peer_id, session.slots[slot])
        needs = partial.needs(most_gaps) if partial else Needs({}, 0, cut_short=False)
        return report._replace(slot=slot, needs=needs)

    def _take(self, session: Session, cargo: Cargo, asks: bool) -> bool:
        layout = session.slots.get(cargo.slot)
        is_new = layout is None
        if layout is None:
            if (layout := cargo.offer) is None:
                session.unplaced.append(cargo)
                return True
            self._delivered.pop(layout.bundle_id, None)
            if self._post.has_received(self._peer_id, layout.bundle_id):
                self._finish(layout)
            session.note_offer(cargo.slot, layout)
        if layout.bundle_id in self._delivered:
            if asks:  # the receipt must have been lost
                _remember(self.receipts, layout.bundle_id)
            return True
        position = cargo.position
        if not _fits(cargo, layout):
            return True
        if layout.symbols == 1:
            symbols = {position.place: cargo.symbol} if position else {}
            return not symbols or self._deliver(layout, decode_block(symbols))
        partial = self._shelf.partial(self._peer_id, layout)
        self.behind = is_new and partial.symbols > 0
        if asks:
            self._memory.note_arriving(Arriving(session.inward, cargo.slot, layout))
        try:
            for each in (*session.unplaced, cargo):
                if each.slot == cargo.slot and each.position and _fits(each, layout):
                    partial.add(each.position, each.symbol)
            session.unplaced.clear()
            return not partial.whole or self._deliver(layout, partial.assemble())
        except FileNotFoundError:  # someone has cleared the shelf, so start again
            self._shelf.discard(self._peer_id, layout.bundle_id)
            raise

    def _deliver(self, layout: Layout, data: bytes) -> bool:
        if bundle_id(data) != layout.bundle_id:
            log.warning("bundle %s does not match its id: starting again", layout.bundle_id.hex())
            self._shelf.discard(self._peer_id, layout.bundle_id)
            return False
        # A courier may have brought it while it was arriving.
        if not self._post.has_received(self._peer_id, layout.bundle_id):
            self._post.deliver(self._peer_id, layout.bundle_id, data)
        self._finish(layout)
        return True

    def _finish(self, layout: Layout) -> None:
        _remember(self._delivered, layout.bundle_id)
        _remember(self.receipts, layout.bundle_id)
        self._shelf.discard(self._peer_id, layout.bundle_id)


def _fits(cargo: Cargo, layout: Layout) -> bool:
    return cargo.position is None or (
        cargo.position.block < layout.blocks and len(cargo.symbol) == layout.symbol_bytes
    )


def _remember(ids: dict[bytes, None], new: bytes) -> None:
    ids[new] = None
    if len(ids) > _RECEIPTS_KEPT:
        del ids[next(iter(ids))]
