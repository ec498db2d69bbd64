"""Which check is made when."""

from collections.abc import Sequence
from functools import partial

from edge_agent.node.home import is_secure
from edge_agent.simulator.checks import delivery
from edge_agent.simulator.checks.media import Media
from edge_agent.simulator.checks.models import Models
from edge_agent.simulator.checks.packets import Packets
from edge_agent.simulator.checks.secrecy import SecureRounds
from edge_agent.simulator.checks.tiers import RelaySums
from edge_agent.simulator.host import Host
from edge_agent.simulator.station import Station


class Promises:
    def __init__(self, hub: Host, relays: Sequence[Station], agents: Sequence[Station]) -> None:
        self._stations = [*relays, *agents]
        self.packets, self.media = Packets(self._stations), Media(self._stations)
        self.models = Models(hub)
        self._sums = [RelaySums(relay) for relay in relays]
        self._heard_when_revoked: dict[Station, int] = {}
        with hub.home.read() as tx:
            secure = is_secure(tx)
        self._rounds = SecureRounds(hub, agents) if secure else None
        if self._rounds:
            hub.before_work = self._rounds.before_work
        hub.after_work = self._hub_worked
        for relay, sums in zip(relays, self._sums, strict=True):
            relay.host.before_work, relay.host.after_work = sums.before_work, sums.after_work
        for agent in agents:
            agent.host.after_work = partial(self._agent_worked, agent)

    def audit_day(self) -> None:
        for sums in self._sums:
            sums.audit()
        for station in self._stations:
            if self._rounds:
                self._rounds.note_masking(station)
            delivery.audit(station)
            if station.revoked:
                self._audit_revoked(station)

    def _hub_worked(self) -> None:
        version = self.models.hub_worked()
        if self._rounds:
            self._rounds.after_work(version)

    def _agent_worked(self, agent: Station) -> None:
        self.models.agent_worked(agent.host)
        if self._rounds:
            self._rounds.note_masking(agent)

    def _audit_revoked(self, station: Station) -> None:
        heard = len(station.arrived())
        if heard > self._heard_when_revoked.setdefault(station, heard):
            how = f"{station.host.name} contributed while revoked"
            raise station.host.world.broken("members only", how)
