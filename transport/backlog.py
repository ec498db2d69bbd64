"""Datagrams that wait in the kernel for a slow device. They leave whatever the orders."""

import fcntl
import sys
import termios
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A slow pace is forgotten by halves, or one stall would close the end of every later window.
_HALF_LIFE_SECONDS = 30.0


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


class Backlog:
    """Times a socket's own queue, whose length is in the kernel's units."""

    def __init__(self, descriptor: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._descriptor, self._clock = descriptor, clock
        self._began_at, self._added, self._largest = 0.0, 0, 1
        self._seconds_each, self._timed_at = 0.0, clock()

    def seconds(self) -> float:
        """Until a datagram sent now has left, at the slowest recent pace.

        The pace outlasts the queue: a radio that has just caught up is no faster than it was.
        """
        held, now = self._held(), self._clock()
        self._seconds_each *= 0.5 ** ((now - self._timed_at) / _HALF_LIFE_SECONDS)
        self._timed_at = now
        if held:
            # Until one has left, the pace is taken to be the best that it could still prove to be.
            gone = max(1, (self._added - held) / self._largest)
            self._seconds_each = max(self._seconds_each, (now - self._began_at) / gone)
        return (held / self._largest + 1) * self._seconds_each

    @contextmanager
    def adding(self) -> Iterator[None]:
        if not (before := self._held()):
            self._began_at, self._added = self._clock(), 0
        yield
        added = max(0, self._held() - before)
        self._added, self._largest = self._added + added, max(self._largest, added)

    def _held(self) -> int:
        answer = fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(answer, sys.byteorder)
