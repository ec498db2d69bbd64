"""Pacing: never faster than planned, and slower when the link turns out to be worse.

Radio links lose datagrams when they are not congested, so ordinary loss does not slow the sender.
A growing round trip does, because it means that a queue is filling. So does overwhelming loss.
Sizes here include the IP and UDP headers.
"""

import math
from collections import deque

from transport.session import Sample

_GUESSED_ROUND_TRIP = 0.5
# A timer that fires late may catch up by this much, and no more, so nothing queues in the kernel.
_CATCH_UP_SECONDS = 0.02
_CATCH_UP_DATAGRAMS = 32
_JITTER_SECONDS = 0.05
# A delay counts as a queue only if it lasts this long. A briefer one is a hiccup.
_RECENT_REPORTS = 3
_RECENT_SECONDS = 0.6
_LOSS_MEMORY = 200  # datagrams
_CLEAN_LOSS = 0.03
_OVERWHELMING_LOSS = 0.6
_SLOWEST_SHARE = 1 / 1024
_SLOWEST_BPS = 100
_FUTILE_CUTS = 5


class Path:
    def __init__(
        self, rate_bps: float, datagram_size: int, round_trip: float | None, former: Path | None
    ) -> None:
        self.planned_bps = self.pace_bps = rate_bps
        self.datagram_size = datagram_size
        self.known_round_trip: float | None = round_trip
        self.free_at = -math.inf
        self._sent = self._lost = 0.0
        if former:
            self.free_at = former.free_at
            if former.planned_bps == rate_bps:
                self._sent, self._lost = former._sent, former._lost
                if round_trip is None:
                    self.known_round_trip = former.known_round_trip
        self._least_round_trip = math.inf
        self._recent: deque[tuple[float, float]] = deque()  # when, and the round trip
        self._arrived_bps: float | None = None
        self._changed_at = -math.inf
        self._queue_at_cut = 0.0
        self._cuts = 0
        self._derive()

    @property
    def round_trip(self) -> float:
        """Without the time that the datagrams themselves take on the air."""
        return _GUESSED_ROUND_TRIP if self.known_round_trip is None else self.known_round_trip

    @property
    def loss(self) -> float:
        # The extra datagrams keep one early loss from looking like a dead link.
        return self._lost / (self._sent + 4)

    @property
    def feared_loss(self) -> float:
        """High until enough datagrams have got through to show otherwise."""
        return (self._lost + 1) / (self._sent + 4)

    @property
    def is_clean(self) -> bool:
        return self.feared_loss < _CLEAN_LOSS

    def airtime(self, size: int) -> float:
        return 8 * size / self.pace_bps

    def transit(self, size: int) -> float:
        """How long after it is sent a datagram has arrived: the guard before a window's end."""
        return self.airtime(size) + self.round_trip / 2 + _CATCH_UP_SECONDS

    def note_sent(self, size: int, now: float) -> None:
        catch_up = min(_CATCH_UP_SECONDS, _CATCH_UP_DATAGRAMS * self.datagram_seconds)
        self.free_at = max(self.free_at, now - catch_up) + self.airtime(size)

    def learn(self, sample: Sample, answer_size: int, now: float) -> None:
        kept = max(0.0, 1 - sample.sent / _LOSS_MEMORY)
        self._sent = kept * self._sent + sample.sent
        self._lost = kept * self._lost + sample.lost
        if sample.arrived_bps:
            self._arrived_bps = (sample.arrived_bps + (self._arrived_bps or sample.arrived_bps)) / 2

        on_air = 8 * (sample.size + answer_size) / self.planned_bps
        round_trip = max(0.0, sample.round_trip - on_air)
        smoothed = (3 * self.round_trip + round_trip) / 4 if self._recent else round_trip
        self.known_round_trip = smoothed
        self._least_round_trip = min(self._least_round_trip, round_trip)
        self._recent.append((now, round_trip))
        while len(self._recent) > _RECENT_REPORTS and self._recent[0][0] < now - _RECENT_SECONDS:
            self._recent.popleft()
        # Only a datagram sent at the present pace says anything about that pace.
        if sample.sent_at >= self._changed_at:
            self._adjust_pace(min(trip for _, trip in self._recent) - self._least_round_trip, now)
        self._derive()

    def _derive(self) -> None:
        """These are read several times for each datagram, and change only with a report."""
        self.datagram_seconds: float = self.airtime(self.datagram_size)
        # How long an answer may take: it can wait behind a datagram, and then ride in another.
        self.timeout = 1.25 * self.round_trip + 2 * self.datagram_seconds + _JITTER_SECONDS
        # How much leaves before the first of it can be reported.
        unqueued = min(self.round_trip, self._least_round_trip + self._tolerated_queue)
        self.pipe_bytes = self.datagram_size + (unqueued + _CATCH_UP_SECONDS) * self.pace_bps / 8

    @property
    def _tolerated_queue(self) -> float:
        return _JITTER_SECONDS + self._least_round_trip / 4 + 1.5 * self.datagram_seconds

    def _adjust_pace(self, queue: float, now: float) -> None:
        if queue > self._tolerated_queue:
            draining = queue < self._queue_at_cut - self._tolerated_queue / 2
            self._queue_at_cut = queue
            if draining:
                self._changed_at = now
            elif self._cuts < _FUTILE_CUTS:
                self._cuts += 1
                self._slow_down(now)
            else:  # Slowing down has not helped, so the route itself has grown longer.
                self._least_round_trip += queue
        elif self.loss > _OVERWHELMING_LOSS and self._sent > _LOSS_MEMORY / 4:
            self._slow_down(now)
            self._sent = self._lost = 0.0
        else:
            self._cuts, self._queue_at_cut = 0, 0.0
            if self.pace_bps < self.planned_bps and queue < self._tolerated_queue / 2:
                self.pace_bps = min(self.planned_bps, 1.06 * self.pace_bps)
                self._changed_at = now

    def _slow_down(self, now: float) -> None:
        pace = min(0.85 * self.pace_bps, self._arrived_bps or math.inf)
        slowest = max(self.pace_bps / 16, self.planned_bps * _SLOWEST_SHARE, _SLOWEST_BPS)
        self.pace_bps = min(self.pace_bps, max(pace, slowest))
        self._changed_at = now
