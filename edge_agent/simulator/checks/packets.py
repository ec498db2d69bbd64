"""Every packet that a node sends, against silence and membership."""

from collections import defaultdict, deque
from collections.abc import Sequence

from edge_agent.simulator.host import Host
from edge_agent.simulator.station import Station
from scheduler.emcon import Mode
from scheduler.units import HOUR
from transport.link import IP_UDP_HEADER_BYTES, Address

_ROUNDING = 1e-3


class Packets:
    def __init__(self, stations: Sequence[Station]) -> None:
        self._by_address = {station.host.address: station for station in stations}
        self._last_hour: dict[Station, deque[tuple[float, int]]] = defaultdict(deque)

    def sent(self, host: Host, datagram: bytes, address: Address) -> Station:
        """Returns the station whose air it crosses."""
        world, sender = host.world, self._by_address.get(host.address)
        world.checked["packets"] += 1
        if sender:
            self._check_orders(sender, len(datagram) + IP_UDP_HEADER_BYTES)
        if sender and address == sender.hub.address:
            wall = host.home.clock().wall
            moment = wall - _ROUNDING, wall + _ROUNDING
            if not any(rule.spans(*moment) for _, rule, _ in sender.sources):
                raise world.broken("silence", f"{host.name} sent outside its windows")
            return sender
        below = self._by_address.get(address)
        if below is None or below.hub is not host:
            raise world.broken("members only", f"{host.name} sent to a stranger")
        if below.revoked:
            how = f"{host.name} sent to {below.host.name}, which is revoked"
            raise world.broken("members only", how)
        return below

    def _check_orders(self, station: Station, size: int) -> None:
        """A relay's orders cover both of its directions together."""
        world, name, sent = station.host.world, station.host.name, self._last_hour[station]
        now = world.now
        sent.append((now, size))
        while sent[0][0] <= now - HOUR:
            sent.popleft()
        for level, rule in station.ordered:
            for start, end in rule.spans(now, now + _ROUNDING):
                if not start <= now < end - _ROUNDING:
                    continue
                if level.mode == Mode.SILENT:
                    raise world.broken("silence", f"{name} sent under an order of silence")
                cap = level.bytes_per_hour
                if cap is not None and sum(size for at, size in sent if at > start) > cap:
                    raise world.broken("silence", f"{name} passed its hourly cap")
