"""Rounds wait for multiples of an agent's usual gap between reports."""

import pytest

from scheduler.units import DAY
from tests.edge_agent.hub.test_rounds import send
from tests.support import rows


def usual_gap(bench):
    return rows(bench.hub, "members")[0].usual_gap


@pytest.mark.parametrize("wrong_wall", [1000.0, 4e9])
def test_a_boot_with_the_wrong_date_does_not_stretch_the_gap(bench, wrong_wall):
    agent, true_wall = bench.agent(), bench.clock.wall
    for _ in range(2):
        bench.clock.advance(DAY)
        send(bench, agent)
    for wall in (wrong_wall, true_wall + 4 * DAY):
        bench.clock.reboot()
        bench.clock.wall = wall
        send(bench, agent)
        assert usual_gap(bench) <= DAY


def test_time_switched_off_counts_towards_the_gap(bench):
    agent = bench.agent()
    send(bench, agent)
    bench.clock.reboot(off_for=30 * DAY)
    send(bench, agent)
    assert usual_gap(bench) == 30 * DAY
