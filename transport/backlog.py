"""Datagrams that wait in the kernel for a slow device. They leave whatever the orders."""

import fcntl
import math
import sys
import termios
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SLOWEST_PACE = 8 / 2400  # seconds a byte
_BYTES_TIMED = 10_000
_REMEMBERED_SECONDS = 60.0
_MARGIN = 1.5  # A radio may slow down further.


def unsent_bytes(user_id: int, port: int | None = None) -> int:
    """What the kernel still holds of a port's datagrams, for a slow device or an ARP answer.

    Where the port is not known, or is not one of the user's, all of theirs count.
    """
    unsent = Counter[int | None]()
    for table in ("udp", "udp6"):
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, local, _, _, queues, _, _, owner, *_ = line.split()
                if int(owner) == user_id:
                    unsent[int(local[-4:], 16)] += int(queues.partition(":")[0], 16)
    return unsent.get(port, unsent.total())


class _Queued(NamedTuple):
    size: int
    charge: int  # what it adds to the kernel's count, which is of memory and not of bytes
    sent_at: float


class Backlog:
    """Times a socket's own queue. A device that lags counts as slow until it proves faster."""

    def __init__(self, descriptor: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._descriptor, self._clock = descriptor, clock
        self._queue: deque[_Queued] = deque()
        self._charged = self._sent = self._gone = 0
        # When a datagram was last seen waiting at the front, and the bytes sent up to its end.
        self._sightings: deque[tuple[float, int]] = deque()
        self._pace = _SLOWEST_PACE

    def note_sent(self, size: int) -> None:
        held = self._held()
        charge = max(0, held - self._charged)
        self._queue.append(_Queued(size, charge, self._clock()))
        self._charged, self._sent = self._charged + charge, self._sent + size
        self._shorten_to(held)

    def seconds(self, size: int) -> float:
        """To allow for these bytes to leave, if sent now. Nothing, while the device keeps up."""
        self._shorten_to(self._held())
        self._look(now := self._clock())
        if not self._sightings:
            self._pace = _SLOWEST_PACE
            return 0.0
        # A shaper has no credit while one waits, so what followed that one went at its real pace.
        seen_at, end = self._sightings[0]
        proven = (now - seen_at) / (self._gone - end) if self._gone > end else math.inf
        if self._queue:
            front = self._queue[0]
            self._pace = min(proven, max(_SLOWEST_PACE, (now - front.sent_at) / front.size))
        else:
            # Neither standing idle nor a stall that is over makes a radio slower.
            self._pace = min(proven, _SLOWEST_PACE, self._pace)
        return _MARGIN * self._pace * (self._sent - self._gone + size)

    def _look(self, now: float) -> None:
        sightings = self._sightings
        if sightings and now - sightings[-1][0] > _REMEMBERED_SECONDS:
            sightings.clear()
        if self._queue:
            end = self._gone + self._queue[0].size
            if sightings and sightings[-1][1] == end:
                sightings.pop()
            sightings.append((now, end))
        while len(sightings) > 1 and self._gone - sightings[1][1] >= _BYTES_TIMED:
            sightings.popleft()

    def _shorten_to(self, held: int) -> None:
        while self._queue and self._charged - self._queue[0].charge >= held:
            size, charge, _ = self._queue.popleft()
            self._charged, self._gone = self._charged - charge, self._gone + size

    def _held(self) -> int:
        answer = fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(answer, sys.byteorder)
