"""One direction of a slow, lossy radio link, for tests, benchmarks, the demo and the simulator."""

import math
import random
from dataclasses import dataclass

from transport.contact import IP_UDP_HEADER_BYTES
from transport.errors import TransportError

# A modem buffers about a second or a round trip, and always has room for a few full datagrams.
_QUEUE_SECONDS = 1.0
_QUEUE_MIN_BYTES = 6000


@dataclass(frozen=True)
class Quality:
    """`loss`, `duplication` and `reordering` are shares of datagrams.

    `burst` is the mean length of a run of losses; 1 means that losses are independent.
    """

    rate_bps: float
    round_trip: float = 0.0
    loss: float = 0.0
    burst: float = 1.0
    duplication: float = 0.0
    reordering: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.rate_bps < math.inf:
            raise TransportError(f"a link's rate must be above zero, not {self.rate_bps}")
        if not 0 <= self.round_trip < math.inf:
            raise TransportError(f"a round trip must be zero or more, not {self.round_trip}")
        if not 1 <= self.burst < math.inf:
            raise TransportError(f"a burst is at least 1 datagram long, not {self.burst}")
        for name in ("loss", "duplication", "reordering"):
            if not 0 <= getattr(self, name) <= 1:
                raise TransportError(f"{name} must be from 0 to 1, not {getattr(self, name)}")


class Channel:
    """A tail-drop queue, then a transmitter, then the air: a lost datagram has used its airtime."""

    def __init__(self, quality: Quality, rng: random.Random) -> None:
        self.quality = quality
        self._rng = rng
        self._free_at = -math.inf
        self._losing = rng.random() < quality.loss

    def carry(self, size: int, now: float) -> list[float]:
        """When a UDP payload of `size` bytes sent at `now` arrives: never, once or twice."""
        quality, rng = self.quality, self._rng
        bytes_per_second = quality.rate_bps / 8
        queue = max(_QUEUE_SECONDS, quality.round_trip, _QUEUE_MIN_BYTES / bytes_per_second)
        if self._free_at - now > queue:
            return []
        airtime = (size + IP_UDP_HEADER_BYTES) / bytes_per_second
        self._free_at = max(self._free_at, now) + airtime
        if self._next_is_lost():
            return []
        arrivals = [self._free_at + quality.round_trip / 2]
        lateness = 3 * airtime + quality.round_trip / 4
        if rng.random() < quality.reordering:
            arrivals[0] += rng.random() * lateness
        if rng.random() < quality.duplication:
            arrivals.append(arrivals[0] + rng.random() * lateness)
        return arrivals

    def _next_is_lost(self) -> bool:
        """Gilbert's two-state model, whose long-run share of losses is `loss`."""
        loss, burst = self.quality.loss, self.quality.burst
        # Independent losses already come in runs of 1 / (1 - loss).
        if loss == 0 or burst * (1 - loss) <= 1:
            chance = loss
        elif self._losing:
            chance = 1 - 1 / burst
        else:
            chance = loss / (burst * (1 - loss))
        self._losing = self._rng.random() < chance
        return self._losing
