import shutil

import numpy as np
import pytest

from edge_agent import rates
from edge_agent.agent import updates
from edge_agent.codec import planes
from edge_agent.errors import Refused
from edge_agent.hub import enrol
from edge_agent.hub.publishing import Optimiser
from edge_agent.node import windows
from edge_agent.node.messages import Update
from edge_agent.tiers import Tier
from edge_agent.worker import due
from scheduler.units import HOUR
from scheduler.windows import Radio, Repeating
from store import models
from tests.support import Bench, rows, settle, slots, train, weights

PARAMETERS = 27


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, aggregation={"momentum": 0, "look_ahead": 0})


def send(bench, agent, value=0.1, base=0, **changes):
    """An update that moves every weight by `value`."""
    digest = rows(bench.hub, "versions", number=base)[0].digest[:8]
    payload = planes.pack(np.ones(PARAMETERS, np.int32))
    update = Update(0, b"", base, digest, Tier.SECRET, 1.0, 100, 60, value, payload)
    with agent.write() as tx:
        updates.queue(agent, tx, 0, update._replace(**changes))
    bench.carry(agent, bench.hub)


def master(bench):
    with bench.hub.read() as tx:
        return Optimiser.of(tx, models.newest(tx)).master


def moved_by_round(bench):
    before = master(bench)
    bench.aggregate()
    return (master(bench) - before).mean()


def test_agents_weigh_by_their_records_and_each_counts_once(bench):
    one, two = bench.agent("one"), bench.agent("two")
    send(bench, one, 0.1, records=100)
    send(bench, one, 0.2, records=300)
    send(bench, two, 0.3, records=600)
    assert moved_by_round(bench) == pytest.approx((300 * 0.175 + 600 * 0.3) / 900, rel=1e-4)
    assert bench.aggregate() is None


def test_a_lone_update_counts_for_its_share_of_the_fleet(bench):
    agents = [bench.agent(name) for name in "abcd"]
    send(bench, agents[0], 0.2)
    assert moved_by_round(bench) == pytest.approx(0.05, rel=1e-4)


def test_staleness_halves_in_three_cycles_and_drops_after_ten(bench):
    agent = bench.agent()
    moves = []
    for _ in range(11):
        send(bench, agent, 0.1)
        moves.append(moved_by_round(bench))
    assert [moves[0], moves[3], moves[9]] == pytest.approx([0.1, 0.05, 0.0125], rel=1e-3)
    send(bench, agent, 0.1)
    assert bench.aggregate() is None
    bench.carry(bench.hub, agent)
    last = rows(agent, "outbox")[-1]
    assert (last.state, last.reason) == ("expired", "it was 11 fleet cycles old")


def test_staleness_counts_cycles_of_the_fleet_and_not_versions(bench):
    agents = [bench.agent(f"a{number}") for number in range(12)]
    for agent in agents:
        send(bench, agent)
        bench.aggregate()
    last = rows(bench.hub, "updates")[-1]
    assert (last.state, last.staleness) == ("counted", pytest.approx(11 / 12))


def test_a_larger_fleet_is_told_to_take_longer_steps(bench):
    agents = [bench.agent(f"a{number}") for number in range(20)]

    def noise_after_a_round_of(some):
        for agent in some:
            send(bench, agent)
        bench.aggregate()
        bench.carry(bench.hub, agents[0])
        with agents[0].read() as tx:
            return rates.planned_noise(agents[0].settings(tx), PARAMETERS)

    usual = noise_after_a_round_of(agents[:1])
    assert noise_after_a_round_of(agents[:14]) == usual
    assert noise_after_a_round_of(agents) == pytest.approx(usual * 2**0.5)
    bench.hub.save_settings({"training": {"agents": 3}})
    assert noise_after_a_round_of(agents[:1]) == usual


def test_a_huge_claim_or_a_huge_update_is_capped(bench):
    agents = [bench.agent(name) for name in "abc"]
    send(bench, agents[0], 0.1)
    send(bench, agents[1], 0.1)
    send(bench, agents[2], 1e9, records=10**9)
    assert moved_by_round(bench) == pytest.approx(0.2 * 0.1 + 0.2 * 0.1 + 0.6 * 0.3, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"base_version": 99}, "does not have"),
        ({"base_digest": b"12345678"}, "does not have"),
        ({"records": 0}, "no records"),
        ({"step": 1e300}, "not finite"),
        ({"payload": planes.pack(np.ones(5000, np.int32))}, "27 values"),
        ({"payload": b"junk"}, "27 values"),
    ],
)
def test_a_bad_update_is_refused_and_its_agent_learns_why(bench, changes, reason):
    agent = bench.agent()
    send(bench, agent, **changes)
    assert bench.aggregate() is None
    bench.carry(bench.hub, agent)
    (row,) = rows(agent, "outbox", kind="update")
    assert row.state == "refused"
    assert reason in row.reason


def test_a_round_closes_when_it_is_full_or_has_waited_long_enough(tmp_path):
    bench = Bench(tmp_path, aggregation={"buffer": 2, "max_wait": "1h"})
    agents = [bench.agent(name) for name in "abc"]
    send(bench, agents[0])
    send(bench, agents[0])
    assert bench.aggregate(forced=False) is None
    send(bench, agents[1])
    assert bench.aggregate(forced=False) == 1
    send(bench, agents[2])
    bench.clock.wall += 5 * HOUR
    assert bench.aggregate(forced=False) is None
    bench.clock.advance(HOUR)
    assert bench.aggregate(forced=False) == 2


def test_a_round_closes_when_the_last_expected_window_has_passed(bench):
    early, late = bench.agent("early"), bench.agent("late")
    with late.write() as tx:
        windows.add(tx, [(Repeating(bench.clock.wall + HOUR, HOUR, 24 * HOUR), Radio(9600))])
    bench.carry(late, bench.hub)
    send(bench, early)
    bench.clock.advance(2 * HOUR - 1)
    assert bench.aggregate(forced=False) is None
    bench.clock.advance(2)
    assert bench.aggregate(forced=False) == 1


def test_the_last_agent_with_budget_cannot_take_the_model_over(bench):
    agents = [bench.agent(name) for name in "abcd"]
    for agent in agents:
        send(bench, agent, runs_left=0)
    bench.aggregate()
    send(bench, agents[0], 0.1, base=1, runs_left=3)
    assert 0 < moved_by_round(bench) < 0.1 / 10


@pytest.mark.parametrize("pull", [0.1, 1.0, 1.4])
@pytest.mark.parametrize(("fleet", "buffer"), [(1, 1), (3, 3), (10, 5), (100, 5)])
def test_momentum_settles_under_delay_however_hard_runs_pull(fleet, buffer, pull):
    optimiser = Optimiser.at_rest(np.ones(100, "f4"))
    held, waiting = [optimiser.master] * fleet, []
    for turn in range(60 * fleet):
        waiting.append(-np.float32(pull) * held[turn % fleet])
        if len(waiting) == buffer:
            optimiser, waiting = optimiser.after(np.mean(waiting, 0), buffer / fleet, 0.6), []
        held[turn % fleet] = optimiser.ahead(1.0)
    assert abs(optimiser.master).max() < 0.05


def test_a_rollback_is_a_new_version_with_the_old_master(bench):
    agent = bench.agent(records=100)
    bench.round(agent)
    old_master, old_weights = master(bench), weights(bench.hub)
    bench.round(agent)
    assert due.roll_back(bench.hub, None, 1) == 3
    bench.carry(bench.hub, agent)
    assert np.array_equal(master(bench), old_master)
    assert (slots(agent)["global"], weights(agent).tobytes()) == (3, old_weights.tobytes())


def test_revoking_sets_aside_what_was_waiting(bench):
    send(bench, bench.agent())
    assert enrol.revoke(bench.hub, "TRUCK") == 1
    assert bench.aggregate() is None


def test_a_restored_agent_is_noticed_and_told_to_stop(bench, tmp_path):
    agent = bench.agent(records=100)
    shutil.copytree(agent.paths.folder, tmp_path / "copy")
    bench.round(agent)
    restored = bench.home("copy")
    train(restored)
    bench.carry(restored, bench.hub)
    assert bench.aggregate() is None
    bench.carry(bench.hub, restored)
    with pytest.raises(Refused, match="restored"):
        train(restored)


def test_a_restored_hub_is_noticed_and_the_fleet_goes_on(bench, tmp_path):
    agent = bench.agent(records=100)
    shutil.copytree(bench.hub.paths.folder, tmp_path / "copy")
    for _ in range(3):
        bench.round(agent)
    bench.hub = bench.home("copy")
    for _ in range(4):
        bench.round(agent)
    assert rows(bench.hub, "audit", event="fork")
    assert slots(agent)["global"] == slots(bench.hub)["global"] > 3
    assert weights(agent).tobytes() == weights(bench.hub).tobytes()
    assert rows(agent, "outbox", kind="update")[-1].state == "counted"


def test_an_agent_that_never_answers_takes_one_model_after_another(bench):
    talker, listener = bench.agent(records=100), bench.agent("listener")
    for version in range(1, 26):
        send(bench, talker, base=version - 1)
        bench.aggregate()
        bench.carry(bench.hub, listener)
        settle(listener)
        assert slots(listener)["deployed"] == version
    assert listener.paths.deployed.exists()
    assert weights(listener).tobytes() == weights(bench.hub).tobytes()
    assert {
        row.base_version
        for row in rows(bench.hub, "outbox", peer_id=listener.identity.public.node_id)
    } == {0}
    assert sum(bool(version.weights_id) for version in rows(listener, "versions")) <= 5
