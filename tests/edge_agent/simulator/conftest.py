import pytest

from edge_agent.settings import validated
from edge_agent.simulator.fleet import fleet_of
from edge_agent.simulator.scenario import Scenario

TWICE_A_DAY = {"length": "20m", "every": "12h", "rate": "9.6kbit"}


@pytest.fixture
def simulate():
    """Each group has a window twice a day unless it says otherwise."""

    def run(days, *groups, seed=0, parameters=5000, prepare=None, **fields):
        agents = [
            {"name": f"group{number}", "records": 500, "windows": [TWICE_A_DAY]} | group
            for number, group in enumerate(groups)
        ]
        fields = {"days": days, "model": {"parameters": parameters}, "agents": agents} | fields
        with fleet_of(validated(Scenario, fields, "scenario"), seed) as fleet:
            if prepare:
                prepare(fleet)
            return fleet.run()

    return run
