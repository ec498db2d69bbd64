"""Setting up a scenario's fleet as its operators would, and running it."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from edge_agent.agent import enrol as agent_enrol
from edge_agent.hub import enrol as hub_enrol
from edge_agent.node import windows
from edge_agent.node.windows import Source
from edge_agent.relay import enrol as relay_enrol
from edge_agent.settings import resolve
from edge_agent.simulator import report
from edge_agent.simulator.air import Air
from edge_agent.simulator.checks.recovery import Recovery
from edge_agent.simulator.checks.spending import WatchedLearner
from edge_agent.simulator.faults import Mishaps
from edge_agent.simulator.host import Host
from edge_agent.simulator.member import Member
from edge_agent.simulator.promises import Promises
from edge_agent.simulator.scenario import Group, Relay, Scenario, Uplink
from edge_agent.simulator.station import Station
from edge_agent.simulator.sticks import Courier
from edge_agent.simulator.workloads import RealRecipe, SizeOnly, Workload
from edge_agent.simulator.world import World
from scheduler.units import DAY
from transport.link import Address
from transport.udp import join_address

# From the block that is reserved for examples. No socket is ever opened.
_HUB, _AGENTS, _RELAYS = "192.0.2.1", "192.0.2.2", "192.0.2.3"


class Fleet:
    def __init__(self, scenario: Scenario, seed: int, folder: Path) -> None:
        self.scenario, self._folder = scenario, folder
        self.world = World(scenario.start, seed)
        self._settings = resolve(scenario.settings, None, "settings")
        places = [(group, place) for group in scenario.agents for place in range(group.count)]
        self.workload: Workload
        if scenario.model.parameters:
            self.workload = SizeOnly(scenario.model.parameters, seed)
        else:
            self.workload = RealRecipe(scenario.model, len(places), seed)
        self.hub = self._found("hub", (_HUB, 4720), scenario.settings)
        self.relays: dict[str, Station] = {}
        for relay in scenario.relays:
            self.relays[relay.name] = self._add_relay(relay)
        self.members = [self._add_agent(number, *place) for number, place in enumerate(places)]
        self._stations = [*self.relays.values(), *self.members]
        self.promises = Promises(self.hub, list(self.relays.values()), self.members)
        self._start()

    def run(self, on_day: Callable[[], object] = lambda: None) -> dict[str, Any]:
        end, recoveries = self.scenario.days * DAY, []
        if faults := self.scenario.faults:
            self.world.at(
                faults.until, lambda: recoveries.append(Recovery(self.hub, self._stations))
            )
        days = [report.day(self.hub, self.members, self.workload)]
        for day in range(1, math.ceil(self.scenario.days) + 1):
            self.world.run_until(min(day * DAY, end))
            self.promises.audit_day()
            days.append(report.day(self.hub, self.members, self.workload))
            on_day()
        for recovery in recoveries:
            recovery.audit()
        return report.summary(self.hub, list(self.relays.values()), self.members, days)

    def close(self) -> None:
        for host in (self.hub, *(station.host for station in self._stations)):
            host.home.close()

    def _found(self, name: str, address: Address, settings: dict[str, Any]) -> Host:
        host = Host(self.world, name, self._folder / name, address)
        self.workload.found(host.home, settings, self._authority(host))
        host.make_learner = lambda: self.workload.learner(host.home)
        return host

    def _authority(self, hub: Host) -> Path:
        return self._folder / f"{hub.name}.authority"

    def _add_relay(self, relay: Relay) -> Station:
        own = {"push": self.scenario.settings.get("push", {})}
        host = self._found(relay.name, (_RELAYS, 10_000 + len(self.relays)), own)
        relay_enrol.init(host.home, host.name, self._folder / ".request")
        speaks_for = relay.speaks_for or max(1, self.scenario.agents_below(relay))
        return Station(host, *self._enrol(host, relay, 0.0, speaks_for))

    def _add_agent(self, number: int, group: Group, place: int) -> Member:
        name = group.names[place]
        host = Host(self.world, name, self._folder / name, (_AGENTS, 10_000 + number))
        agent_enrol.init(host.home, name, self._folder / ".request")
        joined = self._enrol(host, group, place / group.count, None)
        host.home.save_settings({"deploy": self.scenario.settings.get("deploy", {})})
        privacy = self._settings.privacy
        ceiling = privacy.ceiling(group.tier)
        learner = WatchedLearner(host, self.workload.learner(host.home), ceiling, privacy.delta)
        host.make_learner = lambda: learner
        host.step_seconds = self.scenario.model.run_time / self._settings.training.steps
        return Member(host, *joined, number, group, self.workload)

    def _enrol(
        self, host: Host, uplink: Uplink, turn: float, speaks_for: int | None
    ) -> tuple[Host, Station | None, Uplink, list[Source], Air]:
        """Takes the request that `host` has just made to its hub."""
        above = self.relays[uplink.relay] if uplink.relay else None
        hub = above.host if above else self.hub
        request, grants = self._folder / ".request", self._folder / ".grants"
        (granted,) = hub_enrol.enrol(hub.home, [request], grants, self._authority(hub), speaks_for)
        self.workload.join(host.home, Path(granted["grant"]), join_address(hub.address))
        terms = self.world.start, turn, uplink.link.round_trip
        with host.home.write() as tx:
            windows.add(tx, [each.for_agent(*terms) for each in uplink.windows])
            sources = windows.sources(tx)
        return hub, above, uplink, sources, Air(host, hub, uplink, sources)

    def _start(self) -> None:
        for host in (self.hub, *(station.host for station in self._stations)):
            host.emit = partial(self._emit, host)
        for member in self.members:
            member.collect_until(self.scenario.days * DAY)
        self.world.at(0, self.hub.start)
        for station in self._stations:
            station.follow_orders()
            sticks = self._folder / ".sticks" / station.host.name
            courier = Courier(station, sticks, self.promises.media)
            self.world.at(0, station.host.start)
            if self.scenario.faults:
                Mishaps(station, courier, self.scenario.faults)

    def _emit(self, host: Host, datagram: bytes, address: Address) -> None:
        station = self.promises.packets.sent(host, datagram, address)
        station.air.carry(datagram, up=station.host is host)


@contextmanager
def fleet_of(scenario: Scenario, seed: int) -> Iterator[Fleet]:
    with tempfile.TemporaryDirectory(prefix="edge-agent-simulation-") as folder:
        fleet = Fleet(scenario, seed, Path(folder))
        try:
            yield fleet
        finally:
            fleet.close()
