import time
from collections import Counter, defaultdict

import pytest

from edge_agent.simulator.scenario import Faults
from edge_agent.simulator.stages import Stage
from edge_agent.simulator.world import BrokenPromise
from scheduler.units import DAY
from tests.edge_agent.simulator import fleets


class Totals(defaultdict):
    def __init__(self):
        super().__init__(Counter)
        self.broken = []

    def add(self, kind, seed, stormy_contacts, calm_contacts):
        plan = fleets.scenario(kind, seed, stormy_contacts, calm_contacts)
        try:
            report = fleets.run(plan, seed)
        except BrokenPromise as broken:
            self.broken.append(f"{kind}: {broken}")
            return
        agents = report["fleet"]["agents"]
        made, counted, ended = (
            report["fleet"][f"updates_{state}"] for state in ("made", "counted", "refused")
        )
        self["fleets"][kind] += 1
        self["agent-days under faults"][kind] += round(agents * plan.faults.until / DAY)
        self["agent-days, with recovery"][kind] += round(agents * plan.days)
        self["faults struck"].update(report["faults"])
        self["updates made"].update(
            {"counted": counted, "ended otherwise": ended, "waiting": made - counted - ended}
        )
        self["versions"][kind] += report["version"]
        self["checked"].update(report["checked"])

    def __str__(self):
        lines = []
        for title, parts in self.items():
            lines.append(title if title == "checked" else f"{title}: {parts.total():,}")
            lines += [f"    {name}: {amount:,}" for name, amount in sorted(parts.items())]
        return "\n".join([*lines, f"broken promises: {len(self.broken)}", *self.broken])


@pytest.mark.parametrize("kind", fleets.KINDS)
def test_the_promises_hold_under_faults_and_the_fleet_recovers(kind):
    totals = Totals()
    totals.add(kind, seed=0, stormy_contacts=5, calm_contacts=5)
    assert not totals.broken
    assert totals["faults struck"].total() > 20
    assert totals["updates made"]["counted"] > 10


@pytest.mark.long
def test_ten_thousand_agent_days():
    totals, began = Totals(), time.process_time()
    for seed in range(8):
        for kind in fleets.KINDS:
            totals.add(kind, seed, stormy_contacts=19, calm_contacts=7)
        print(f"seed {seed}: {len(totals.broken)} broken so far", *totals.broken, flush=True)
    print(f"{totals}\nCPU time: {time.process_time() - began:.0f} s")
    assert not totals.broken
    assert totals["agent-days under faults"].total() >= 10_000
    by_stage = {"round_restarts", "round_dropouts"}
    every_fault = Faults.model_fields.keys() - by_stage - {"until"}
    every_fault |= {f"{fault}, {stage}" for fault in by_stage for stage in Stage}
    assert totals["faults struck"].keys() == every_fault
