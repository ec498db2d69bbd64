"""Once the faults have stopped, backlogs drain and everyone who can hear gets new versions."""

from collections.abc import Sequence

from edge_agent.hub import schedules
from edge_agent.privacy import ledger
from edge_agent.simulator.host import Host
from edge_agent.simulator.station import Station
from scheduler.emcon import Mode
from scheduler.units import DAY
from store import models, outbox, schema
from transport.link import airtime_bytes

# A push is planned to fail now and then, but not for this many versions running.
_VERSIONS_PUSHED = 3


class Recovery:
    """Made when the faults stop."""

    def __init__(self, hub: Host, stations: Sequence[Station]) -> None:
        self._hub, self._stations, self._world = hub, stations, hub.world
        self._since, self._version = hub.world.now, _version_on(hub)
        self._backlog = {station: _waiting(station) for station in stations}

    def audit(self) -> None:
        for station in self._stations:
            if station.revoked or (station.above and not self._reaches_top(station.above)):
                continue
            if self._can_talk(station):
                self._audit_talker(station)
            elif self._can_listen(station):
                self._audit_listener(station)

    def _audit_talker(self, station: Station) -> None:
        name, home, held = station.host.name, station.host.home, _version_on(station.host)
        if stuck := self._backlog[station] & _waiting(station):
            raise self._world.broken("delivery", f"{name}'s bundle {min(stuck)} never left")
        with home.read() as tx:
            can_learn = bool(ledger.live_blocks(tx, home.settings(tx).privacy))
        if held < self._version or (can_learn and held == self._version):
            raise self._world.broken("delivery", f"{name} has stalled at version {held}")

    def _audit_listener(self, station: Station) -> None:
        if _version_on(station.hub) < self._version + _VERSIONS_PUSHED:
            return
        self._world.checked["silent listeners"] += 1
        if (held := _version_on(station.host)) <= self._version:
            how = f"{station.host.name} is listening, and was pushed nothing after version {held}"
            raise self._world.broken("delivery", how)

    def _reaches_top(self, station: Station | None) -> bool:
        return station is None or (
            not station.revoked and self._can_talk(station) and self._reaches_top(station.above)
        )

    def _can_talk(self, station: Station) -> bool:
        by_radio = self._can_hear(station) and not self._is_silenced(station)
        return by_radio or bool(station.uplink.courier_every)

    def _can_hear(self, station: Station) -> bool:
        offline = any(end > self._since + 1 for _, end in station.air.outages)
        hub_is_silent = station.above and self._is_silenced(station.above)
        return bool(station.sources) and not offline and not hub_is_silent

    def _is_silenced(self, station: Station) -> bool:
        return any(
            end - start > DAY and end > self._since + 1
            for level, rule in station.ordered
            if level.mode == Mode.SILENT
            for start, end in rule.spans(self._since, self._world.now)
        )

    def _can_listen(self, station: Station) -> bool:
        """Whether its hub knows where and when it listens, and a whole model fits in a push."""
        home, link = station.hub.home, station.uplink.link
        with home.read() as tx:
            push, size = home.settings(tx).push, len(tx.blob(models.newest(tx).weights_id))
            member = tx.get(schema.members, peer_id=station.node_id)
            address = tx.get(schema.peers, node_id=station.node_id).address
        window = next(schedules.windows_of(member, home.clock().wall + DAY), None)
        if not (self._can_hear(station) and address and window):
            return False
        radio, seconds = window.radio, min(DAY, window.end - window.opened)
        room = min(push.bytes_per_day, seconds * radio.rate_bps / 8 / 2)
        fits = airtime_bytes(size, radio.rate_bps, push.loss) <= min(
            room, radio.byte_allowance or room
        )
        return fits and link.loss <= push.loss and not link.missed_windows


def _version_on(host: Host) -> int:
    with host.home.read() as tx:
        return int(models.newest(tx).number)


def _waiting(station: Station) -> set[int]:
    with station.host.home.read() as tx:
        return {row.id for row in outbox.pending(tx, peer_id=tx.fact("hub_id"))}
