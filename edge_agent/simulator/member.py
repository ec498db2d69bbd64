"""A simulated agent, and the records that it collects."""

import math
from dataclasses import dataclass
from functools import partial

from edge_agent.simulator.scenario import Group
from edge_agent.simulator.station import Station
from edge_agent.simulator.workloads import Workload
from scheduler.units import DAY


@dataclass(eq=False)
class Member(Station):
    number: int
    group: Group
    workload: Workload
    records: int = 0

    def collect_until(self, end: float) -> None:
        group = self.group
        days = range(1, math.ceil(end / DAY) if group.records_per_day else 0)
        first = group.records
        if first is None:
            first = self.workload.first_records(self.number, group.records_per_day * len(days))
        self.collect(first)
        for day in days:
            self.host.world.at(day * DAY, partial(self.collect, group.records_per_day))

    def collect(self, count: int) -> None:
        if count:
            self.records += count
            self.add(range(self.records - count, self.records))

    def add(self, records: range) -> None:
        self.workload.add(self.host.home, self.number, records, self.group.tier)
        self.host.ring()
