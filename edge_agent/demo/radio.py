"""A slow, lossy link between one agent and the hub, as two loopback sockets."""

import heapq
import random
import time

from transport.emulation import Channel, Quality
from transport.link import IP_UDP_HEADER_BYTES, Address
from transport.udp import Port

LOOPBACK = "127.0.0.1"


class EmulatedRadio:
    def __init__(self, hub: Address, quality: Quality) -> None:
        self.near, self.far = Port((LOOPBACK, 0)), Port((LOOPBACK, 0))
        self._hub = hub
        self._agent: Address | None = None
        self._up, self._down = (Channel(quality, random.Random()) for _ in range(2))
        self._in_flight: list[tuple[float, bool, bytes]] = []
        self.datagrams_up = self.datagrams_down = 0
        self.bytes = 0

    def relay(self) -> None:
        """Take what either end has sent, and hand over what has had time to arrive."""
        now = time.monotonic()
        for up, port, channel in ((True, self.near, self._up), (False, self.far, self._down)):
            for datagram, source in port.receive():
                self.bytes += len(datagram) + IP_UDP_HEADER_BYTES
                if up:
                    self._agent, self.datagrams_up = source, self.datagrams_up + 1
                else:
                    self.datagrams_down += 1
                for arrival in channel.carry(len(datagram), now):
                    heapq.heappush(self._in_flight, (arrival, up, datagram))
        while self._in_flight and self._in_flight[0][0] <= now:
            _, up, datagram = heapq.heappop(self._in_flight)
            if up:
                self.far.send(datagram, self._hub)
            elif self._agent:
                self.near.send(datagram, self._agent)

    def close(self) -> None:
        self.near.close()
        self.far.close()
