"""One end's numbering of the datagrams of one call: what is fresh, and what a report measures."""

from collections import deque
from typing import NamedTuple

from transport.cipher import binding
from transport.erasure import Layout
from transport.wire import CallId, Cargo, Report

_REPLAY_WINDOW = 4096
_SENDS_KEPT = 16_384
_SLOTS_KEPT = 4
_UNPLACED_KEPT = 12


class Sample(NamedTuple):
    """What one report says about the datagrams sent since those of the report before."""

    sent_at: float
    size: int
    round_trip: float
    sent: int
    lost: int
    arrived_bps: float | None


class Session:
    def __init__(self, call: CallId, now: float, *, calling: bool) -> None:
        self.call = call
        self.began_at = now
        self.outward = binding(call, from_caller=calling)
        self.inward = binding(call, from_caller=not calling)
        self.next_number = 0
        self.newest = -1
        self.slots: dict[int, Layout] = {}  # the bundles that the peer has offered
        self.unplaced: deque[Cargo] = deque(maxlen=_UNPLACED_KEPT)  # came before their offer
        self._next_slot = 0
        self._newest_at = now
        self._received = 0
        self._window = 0  # bit n: datagram `newest - n` has come
        self._sends: deque[tuple[int, float, int]] = deque(maxlen=_SENDS_KEPT)
        self._reported_received = 0
        self._reported_at: float | None = None

    def accept(self, number: int, now: float) -> bool:
        """True once for each number, and never for one too old to tell."""
        age = self.newest - number
        if age < 0:
            kept = self._window << min(-age, _REPLAY_WINDOW)
            self._window = kept & ((1 << _REPLAY_WINDOW) - 1) | 1
            self.newest, self._newest_at = number, now
        elif age >= _REPLAY_WINDOW or self._window >> age & 1:
            return False
        else:
            self._window |= 1 << age
        self._received += 1
        return True

    def note_sent(self, size: int, now: float) -> None:
        self._sends.append((self.next_number, now, size))
        self.next_number += 1

    def take_slot(self) -> int:
        self._next_slot += 1
        return self._next_slot - 1

    def note_offer(self, slot: int, layout: Layout) -> None:
        self.slots[slot] = layout
        if len(self.slots) > _SLOTS_KEPT:
            del self.slots[min(self.slots)]

    def report(self, now: float) -> Report:
        return Report(self.newest, self._received, max(0.0, now - self._newest_at))

    def measure(self, report: Report, now: float) -> Sample | None:
        """None if the report covers nothing new."""
        covered = []
        while self._sends and self._sends[0][0] <= report.seen:
            covered.append(self._sends.popleft())
        if not covered:
            return None
        arrived = min(len(covered), max(1, report.received - self._reported_received))
        self._reported_received += arrived
        at, before = now - report.delay, self._reported_at
        self._reported_at = at
        arrived_bps = None
        if before is not None and at > before:
            mean_size = sum(size for _, _, size in covered) / len(covered)
            arrived_bps = 8 * arrived * mean_size / (at - before)
        _, sent_at, size = covered[-1]
        return Sample(
            sent_at, size, at - sent_at, len(covered), len(covered) - arrived, arrived_bps
        )
