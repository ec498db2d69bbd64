"""The radio path between one station and its hub, and the count of what crosses it."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from edge_agent.node.windows import Source
from edge_agent.simulator.host import Host
from edge_agent.simulator.scenario import Uplink
from scheduler.spans import Span
from scheduler.units import DAY
from scheduler.windows import Window, timeline
from transport.emulation import Channel, Quality
from transport.link import IP_UDP_HEADER_BYTES

_LARGEST_RECEIPT = 80


class Air:
    """Carries datagrams only while a window is truly open, whatever either end's clock says."""

    def __init__(self, host: Host, hub: Host, uplink: Uplink, sources: Sequence[Source]) -> None:
        self._world = host.world
        self._host, self._hub = host, hub
        self._link = uplink.link
        self._sources = sources
        self._channels: dict[tuple[bool, float], Channel] = {}
        self._window: Window | None = None
        self._missed = False
        self.outages: list[Span] = [
            (spell.start, spell.start + (spell.length or math.inf)) for spell in uplink.offline
        ]
        self.receipts_lost_until = -math.inf
        self.on_datagram: Callable[[], None] = lambda: None
        self.overheard: deque[tuple[Host, bytes]] = deque(maxlen=16)
        self.bytes_up = self.bytes_down = 0
        self.seconds_up = self.seconds_down = 0.0

    def carry(self, datagram: bytes, *, up: bool) -> None:
        now, window, size = (
            self._world.now,
            self._open_window(),
            len(datagram) + IP_UDP_HEADER_BYTES,
        )
        rate = window.radio.rate_bps if window else min(r.rate_bps for _, _, r in self._sources)
        if up:
            self.bytes_up, self.seconds_up = self.bytes_up + size, self.seconds_up + 8 * size / rate
        else:
            self.bytes_down += size
            self.seconds_down += 8 * size / rate
        self.on_datagram()
        if window is None or self._missed or any(start <= now < end for start, end in self.outages):
            return
        if now < self.receipts_lost_until and len(datagram) <= _LARGEST_RECEIPT:
            return
        sender, receiver = (self._host, self._hub) if up else (self._hub, self._host)
        for arrival in self._channel(up, rate).carry(len(datagram), now):
            self._world.at(arrival, partial(self._arrive, sender, receiver, datagram))

    def window_seconds(self, end: float) -> float:
        found = timeline(self._sources, self._world.start, self._world.start + end)
        return sum(window.end - window.start for window in found)

    def _arrive(self, sender: Host, receiver: Host, datagram: bytes) -> None:
        # A replay may draw a question if the first copy could not be read, as if it were lost.
        if receiver.is_up and receiver.knows_keys_of(sender):
            self.overheard.append((receiver, datagram))
        receiver.receive(datagram, sender.address)

    def _open_window(self) -> Window | None:
        wall = self._world.start + self._world.now
        if self._window is None or wall >= self._window.end:
            self._window = next(iter(timeline(self._sources, wall, wall + DAY)), None)
            if self._window:
                # A link that is always open is missed a day at a time.
                occasion = max(self._window.opened, self._window.end - DAY) // 1
                luck = self._world.chance(f"{self._host.name} {occasion}").random()
                self._missed = luck < self._link.missed_windows
        return self._window if self._window and self._window.start <= wall else None

    def _channel(self, up: bool, rate: float) -> Channel:
        if (up, rate) not in self._channels:
            link = self._link
            quality = Quality(
                rate, link.round_trip, link.loss, link.burst, link.duplication, link.reordering
            )
            chance = self._world.chance(f"{self._host.name} {up} {rate}")
            self._channels[up, rate] = Channel(quality, chance)
        return self._channels[up, rate]
