"""Secure fleets in the simulator, which checks the five promises as it goes."""

import pytest

from edge_agent.settings import validated
from edge_agent.simulator.fleet import fleet_of
from edge_agent.simulator.scenario import Scenario


def group(count, name="truck", rate="64kbit", **more):
    return {"name": name, "count": count, "windows": [WINDOW | {"rate": rate}]} | more


WINDOW = {"length": "5m", "every": "12h", "staggered": True}
UPDATES_ONLY = {"level": "restricted", "kinds": "update", "from": "1d"}
STORIES = {
    "couriers that take the stick back a week later": {
        "days": 43,
        "agents": [{"count": 4, "courier_every": "7d"}],
    },
    "a level that lets only updates go": {"days": 4, "agents": [group(4, emcon=[UPDATES_ONLY])]},
    "a member whose upload needs two windows": {
        "days": 6,
        "model": {"parameters": 50_000},
        "agents": [group(3), group(1, "thin", "600bit")],
    },
}


def simulate(story, seed=1):
    fields = {"model": {"parameters": 2000}, "settings": {"aggregation": {"secure": True}}} | story
    with fleet_of(validated(Scenario, fields, "the story"), seed) as fleet:
        return fleet.run()


@pytest.mark.parametrize("story", STORIES)
def test_no_update_is_wasted_and_every_member_counts(story):
    for agent in simulate(STORIES[story])["agents"]:
        assert agent["updates_refused"] == 0
        assert agent["updates_counted"] >= max(2, agent["updates_made"] - 3)
