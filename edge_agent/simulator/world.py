"""Virtual time: true seconds since the start, and the events that wait for them."""

import heapq
import random
from collections import Counter
from collections.abc import Callable
from itertools import count

from edge_agent.errors import Failure
from scheduler.units import format_duration


class BrokenPromise(Failure):
    """The product did something that it promises never to do."""


class World:
    def __init__(self, start: float, seed: int) -> None:
        self.start = start
        self.seed = seed
        self.now = 0.0
        self.struck: Counter[str] = Counter()
        self.checked: Counter[str] = Counter()
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def chance(self, purpose: str) -> random.Random:
        """A stream for one purpose, so that a change in one place leaves the others' luck alone."""
        return random.Random(f"{self.seed} {purpose}")

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (max(time, self.now), next(self._order), action))

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        self.at(self.now + seconds, action)

    def run_until(self, end: float) -> None:
        while self._events and self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = end

    def broken(self, promise: str, how: str) -> BrokenPromise:
        when = f"{format_duration(self.now)} in, with seed {self.seed}"
        return BrokenPromise(f"the promise of {promise} was broken {when}: {how}")
