import pytest

from edge_agent.hub import rounds
from edge_agent.node import emcon, windows
from scheduler.emcon import SILENT
from scheduler.units import DAY, HOUR
from scheduler.windows import Always, Once, Radio, Repeating
from tests.edge_agent.hub.test_rounds import send
from tests.support import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, aggregation={"rounds": "synchronous", "buffer": 1, "max_wait": "3h"})


def announcing(bench, name, rule):
    agent = bench.agent(name)
    with agent.write() as tx:
        windows.add(tx, [(rule, Radio(9600))])
    bench.carry(agent, bench.hub)
    return agent


def hours_left(bench):
    with bench.hub.read() as tx:
        current = rounds.current(tx, bench.hub.settings(tx).aggregation, bench.clock())
    return (current.closes_at - bench.clock.wall) / HOUR


def test_it_waits_for_every_agent_whatever_the_buffer(bench):
    *first, last = [bench.agent(name) for name in "abc"]
    for agent in first:
        send(bench, agent)
        assert bench.aggregate(forced=False) is None
    send(bench, last)
    assert bench.aggregate(forced=False) == 1


def test_the_deadline_is_the_last_absent_agents_window_even_past_max_wait(bench):
    early, now = bench.agent("early"), bench.clock.wall
    announcing(bench, "soon", Repeating(now + HOUR, HOUR, DAY))
    announcing(bench, "late", Repeating(now + 6 * HOUR, HOUR, DAY))
    send(bench, early)
    bench.clock.advance(7 * HOUR - 1)
    assert bench.aggregate(forced=False) is None
    bench.clock.advance(2)
    assert bench.aggregate(forced=False) == 1


def test_an_agent_gets_one_window_to_fetch_the_version_and_the_next_to_answer(bench):
    early = bench.agent("early")
    late = announcing(bench, "late", Repeating(bench.clock.wall + HOUR, HOUR, 4 * HOUR))
    send(bench, early)
    bench.aggregate()
    send(bench, early, base=1)
    assert hours_left(bench) == 6
    bench.clock.advance(1.5 * HOUR)
    bench.carry(bench.hub, late)
    bench.carry(late, bench.hub)
    assert hours_left(bench) == 4.5


def test_a_window_lost_to_announced_silence_does_not_count(bench):
    early, now = bench.agent("early"), bench.clock.wall
    late = announcing(bench, "late", Repeating(now + HOUR, HOUR, 4 * HOUR))
    emcon.add_order(late.orders, SILENT, Once(now + HOUR / 2, now + 3 * HOUR))
    bench.carry(late, bench.hub)
    send(bench, early)
    assert hours_left(bench) == 6


@pytest.mark.parametrize("rule", [None, Always(), Once(0, 10)])
def test_max_wait_bounds_an_agent_with_no_window_to_wait_for(bench, rule):
    early = bench.agent("early")
    announcing(bench, "late", rule) if rule else bench.agent("late")
    send(bench, early)
    assert hours_left(bench) == 3


def test_a_receipt_from_when_the_clock_ran_ahead_does_not_hold_the_round(bench):
    early = bench.agent("early")
    late = announcing(bench, "late", Repeating(bench.clock.wall + HOUR, HOUR, 4 * HOUR))
    send(bench, early)
    bench.aggregate()
    bench.clock.wall += 10 * DAY
    bench.carry(bench.hub, late)
    bench.carry(late, bench.hub)
    bench.clock.wall -= 10 * DAY
    send(bench, early, base=1)
    assert hours_left(bench) == 2
