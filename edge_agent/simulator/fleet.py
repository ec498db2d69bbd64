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
from edge_agent.settings import resolve
from edge_agent.simulator import report
from edge_agent.simulator.air import Air
from edge_agent.simulator.faults import Mishaps
from edge_agent.simulator.host import Host
from edge_agent.simulator.member import Member
from edge_agent.simulator.promises import Promises
from edge_agent.simulator.scenario import Group, Scenario
from edge_agent.simulator.spending import WatchedLearner
from edge_agent.simulator.workloads import RealRecipe, SizeOnly, Workload
from edge_agent.simulator.world import World
from scheduler.units import DAY
from transport.link import Address
from transport.udp import join_address

# From the block that is reserved for examples. No socket is ever opened.
_HUB = ("192.0.2.1", 4720)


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
        self.hub = Host(self.world, "hub", folder / "hub", _HUB)
        self._authority = folder / "authority.key"
        self.workload.found(self.hub.home, scenario.settings, self._authority)
        self.members = [self._enrol(number, *place) for number, place in enumerate(places)]
        self.promises = Promises(self.hub, self.members)
        self._connect()

    def run(self, on_day: Callable[[], object] = lambda: None) -> dict[str, Any]:
        end, faults, backlog = self.scenario.days * DAY, self.scenario.faults, []
        if faults:
            self.world.at(faults.until, lambda: backlog.append(self.promises.backlog()))
        days = [report.day(self.hub, self.members, self.workload)]
        for day in range(1, math.ceil(self.scenario.days) + 1):
            self.world.run_until(min(day * DAY, end))
            self.promises.audit_delivery()
            days.append(report.day(self.hub, self.members, self.workload))
            on_day()
        if faults:
            self.promises.audit_recovery(*backlog[0], since=faults.until)
        return report.summary(self.hub, self.members, days)

    def close(self) -> None:
        for host in (self.hub, *(member.host for member in self.members)):
            host.home.close()

    def _enrol(self, number: int, group: Group, place: int) -> Member:
        name = f"{group.name}-{place + 1}"
        host = Host(
            self.world, name, self._folder / "agents" / name, ("192.0.2.2", 10_000 + number)
        )
        request, grants = self._folder / "request", self._folder / "grants"
        agent_enrol.init(host.home, name, request)
        (granted,) = hub_enrol.enrol(self.hub.home, [request], grants, self._authority)
        self.workload.join(host.home, Path(granted["grant"]), join_address(_HUB))
        host.home.save_settings({"deploy": self.scenario.settings.get("deploy", {})})
        terms = self.world.start, place / group.count, group.link.round_trip
        with host.home.write() as tx:
            windows.add(tx, [each.for_agent(*terms) for each in group.windows])
            sources = windows.sources(tx)
        air = Air(host, self.hub, group, sources)
        return Member(number, host, self.hub, group, sources, air, self.workload)

    def _connect(self) -> None:
        def down(datagram: bytes, address: Address) -> None:
            self.promises.hub_sends(address).air.carry(datagram, up=False)

        def up(member: Member, datagram: bytes, address: Address) -> None:
            self.promises.agent_sends(member, datagram, address)
            member.air.carry(datagram, up=True)

        self.hub.emit, self.hub.after_work = down, self.promises.hub_worked
        self.hub.make_learner = lambda: self.workload.learner(self.hub.home)
        self.promises.hub_worked()
        self.world.at(0, self.hub.start)
        privacy = self._settings.privacy
        for member in self.members:
            host, ceiling = member.host, privacy.ceiling(member.group.tier)
            learner = WatchedLearner(host, self.workload.learner(host.home), ceiling, privacy.delta)
            host.make_learner = partial(lambda same: same, learner)
            host.emit, host.after_work = (
                partial(up, member),
                partial(self.promises.agent_worked, member),
            )
            host.step_seconds = self.scenario.model.run_time / self._settings.training.steps
            member.follow_scenario(
                self.scenario.days * DAY, self._folder / f"stick-{member.number}"
            )
            self.world.at(0, host.start)
            if self.scenario.faults:
                Mishaps(member, self.scenario.faults)


@contextmanager
def fleet_of(scenario: Scenario, seed: int) -> Iterator[Fleet]:
    with tempfile.TemporaryDirectory(prefix="edge-agent-simulation-") as folder:
        fleet = Fleet(scenario, seed, Path(folder))
        try:
            yield fleet
        finally:
            fleet.close()
