"""One simulated platform, and what its operator does by the scenario."""

import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from edge_agent.hub import enrol
from edge_agent.node import courier, emcon
from edge_agent.node.windows import Source
from edge_agent.roles import role_of
from edge_agent.simulator.air import Air
from edge_agent.simulator.host import Host
from edge_agent.simulator.scenario import Group, Order
from edge_agent.simulator.workloads import Workload
from scheduler.emcon import Level
from scheduler.units import DAY, HOUR
from scheduler.windows import Once, Repeating

_FOR_EVER = 50 * 365 * DAY
_COURIER_TRIP = HOUR


@dataclass
class Member:
    """`ordered` is the simulator's own record of EMCON orders, in true time."""

    number: int
    host: Host
    hub: Host
    group: Group
    sources: list[Source]
    air: Air
    workload: Workload
    ordered: list[tuple[Level, Once | Repeating]] = field(default_factory=list)
    records: int = 0
    revoked: bool = False

    def follow_scenario(self, end: float, stick: Path) -> None:
        world, group = self.host.world, self.group
        days = range(1, math.ceil(end / DAY) if group.records_per_day else 0)
        first = group.records
        if first is None:
            first = self.workload.first_records(self.number, group.records_per_day * len(days))
        self.collect(first)
        for day in days:
            world.at(day * DAY, partial(self.collect, group.records_per_day))
        for order in group.emcon:
            if order.announced:
                self._order_ahead(order)
            else:
                world.at(
                    order.start, partial(self.order_now, order.level, order.length or _FOR_EVER)
                )
        for trip in range(1, int(end // group.courier_every) + 1) if group.courier_every else ():
            world.at(trip * (group.courier_every or 0), partial(self._send_courier, stick))
        if group.revoked_at is not None:
            world.at(group.revoked_at, self._revoke)

    def collect(self, count: int) -> None:
        if count:
            self.records += count
            self.add(range(self.records - count, self.records))

    def add(self, records: range) -> None:
        self.workload.add(self.host.home, self.number, records, self.group.tier)
        self.host.ring()

    def order_now(self, level: Level, seconds: float) -> None:
        emcon.add_order(self.host.home.orders, level, seconds)
        self.ordered.append((level, Once(self.host.world.now, self.host.world.now + seconds)))
        self.host.ring()

    def _order_ahead(self, order: Order) -> None:
        def rule(zero: float) -> Once | Repeating:
            start, length = zero + order.start, order.length or _FOR_EVER
            return (
                Repeating(start, length, order.every)
                if order.every
                else Once(start, start + length)
            )

        emcon.add_order(self.host.home.orders, order.level, rule(self.host.world.start))
        self.ordered.append((order.level, rule(0.0)))

    def _send_courier(self, stick: Path) -> None:
        """To the hub, and home again once the hub has had time for a round."""

        def write(host: Host) -> None:
            courier.export(host.home, role_of(host.home), stick)

        def read(host: Host) -> None:
            courier.take_in(host.home, role_of(host.home), stick)
            host.ring()

        world = self.host.world
        write(self.host)
        world.after(_COURIER_TRIP, partial(read, self.hub))
        world.after(1.5 * _COURIER_TRIP, partial(write, self.hub))
        world.after(2.5 * _COURIER_TRIP, partial(read, self.host))

    def _revoke(self) -> None:
        enrol.revoke(self.hub.home, self.host.name)
        self.revoked = True
        self.hub.ring()
