import shutil

import numpy as np
import pytest

from edge_agent import steering
from edge_agent.codec import planes
from edge_agent.errors import Refused
from edge_agent.hub import enrol
from edge_agent.node import messages
from edge_agent.node.messages import Relayed, Update
from edge_agent.relay import sums, uplink
from edge_agent.tiers import Tier
from edge_agent.worker import due
from store.outbox import PENDING, State
from tests.edge_agent.relay.steps import (
    PARAMETERS,
    master,
    moved_by_round,
    outcomes,
    pass_down,
    pass_up,
    send,
)
from tests.support import Bench, rows, settle, slots, weights

COUNTED = ("counted", "it went into version 1")


def below(bench, relay, count):
    return [bench.agent(f"{relay.paths.folder.name}-{n}", hub=relay) for n in range(count)]


@pytest.mark.parametrize("by", ["records", "equal"])
def test_the_top_moves_as_it_would_with_every_agent_its_own(tmp_path, by):
    sent = [(0.1, 100), (0.2, 150), (0.15, 200), (0.25, 120), None, (0.12, 120)]
    moves = []
    for relayed in (0, 5):
        settings = {"momentum": 0, "look_ahead": 0, "weights": by}
        bench = Bench(tmp_path / str(relayed), aggregation=settings)
        relay = bench.relay(aggregation={"weights": by}) if relayed else None
        hubs = [relay] * relayed + [bench.hub] * (len(sent) - relayed)
        agents = [bench.agent(f"a{n}", hub=hub) for n, hub in enumerate(hubs)]
        for agent, hub, update in zip(agents, hubs, sent, strict=True):
            if update:
                send(bench, agent, hub, update[0], records=update[1])
        if relay:
            assert len(pass_up(bench, relay)) == 1
        moves.append(moved_by_round(bench))
    assert moves[1] == pytest.approx(moves[0], rel=1e-4)


def test_rounding_a_sum_adds_little_to_its_noise(tmp_path):
    recipe = "from torch import nn\ndef build_model(): return nn.Linear(999, 10)"
    bench = Bench(tmp_path, recipe, aggregation={"momentum": 0})
    relay, generator = bench.relay(), np.random.default_rng(0)
    changes = np.rint(generator.normal(0, 0.4, (4, 10_000))).astype(np.int32)
    for agent, change in zip(below(bench, relay, 4), changes, strict=True):
        send(bench, agent, relay, 0.01, payload=planes.pack(change))
    pass_up(bench, relay)
    before, mean = master(bench.hub), 0.01 * changes.mean(axis=0)
    bench.aggregate()
    assert np.var(master(bench.hub) - before - mean) < 0.05 * np.var(mean)


@pytest.mark.parametrize(("speaks_for", "share"), [(20, 8 / 10), (2, 6 / 8), (None, 3 / 5)])
def test_a_relay_weighs_as_its_agents_up_to_what_the_operator_allows(bench, speaks_for, share):
    relay = bench.relay(speaks_for=speaks_for)
    for agent in below(bench, relay, 8):
        send(bench, agent, relay, 0.2)
    pass_up(bench, relay)
    for name in "ab":
        send(bench, bench.agent(name), bench.hub, 0.1)
    assert moved_by_round(bench) == pytest.approx(0.2 * share + 0.1 * (1 - share), rel=1e-4)


def test_an_agent_cannot_claim_a_relays_weight(bench):
    liar, *others = [bench.agent(name) for name in "abc"]
    send(bench, liar, bench.hub, 0.2, records=10**6, relayed=Relayed(1000, 1000, 10**6))
    assert bench.aggregate(forced=False) is None
    for agent in others:
        send(bench, agent, bench.hub, 0.1)
    assert moved_by_round(bench) == pytest.approx(0.6 * 0.2 + 0.4 * 0.1, rel=1e-4)


def test_a_relays_agents_fill_the_buffer(bench, relay):
    bench.agent("absent")
    agents = below(bench, relay, 6)
    for count, version in [(4, None), (5, 1)]:
        for agent in agents[:count]:
            send(bench, agent, relay)
        pass_up(bench, relay)
        assert bench.aggregate(forced=False) == version


def test_each_base_has_its_own_sum_so_the_top_discounts_the_stale_one(bench, relay):
    fresh, stale = below(bench, relay, 2)
    for _ in range(6):
        send(bench, fresh, relay)
        pass_up(bench, relay)
        bench.aggregate()
        pass_down(bench, relay, fresh)
    send(bench, fresh, relay, 0.1)
    send(bench, stale, relay, 0.2)
    assert len(pass_up(bench, relay)) == 2
    assert moved_by_round(bench) == pytest.approx((0.1 + 0.2 / 2) / 2, rel=1e-4)


def test_an_update_counts_once_through_lost_sticks_and_restarts(bench, relay):
    (agent,) = below(bench, relay, 1)
    send(bench, agent, relay)
    for _ in range(3):
        relay.close()
        relay = bench.home("relay")
        bench.carry(agent, relay)
        pass_up(bench, relay)
    bench.carry(relay, agent)
    assert outcomes(agent) == [("delivered", "its receipt came back")]
    assert moved_by_round(bench) == pytest.approx(0.1, rel=1e-4)
    pass_down(bench, relay, agent)
    settle(agent)
    assert outcomes(agent) == [COUNTED]
    assert weights(agent, "deployed").tobytes() == weights(bench.hub).tobytes()
    assert (pass_up(bench, relay), bench.aggregate(), rows(relay, "sums")) == ([], None, [])


def test_a_crash_before_sealing_loses_nothing(bench, relay, monkeypatch):
    first, second = below(bench, relay, 2)
    send(bench, first, relay, 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(sums.updates, "queue", None)
        with pytest.raises(TypeError):
            uplink.pass_up(relay, None, forced=True)
    send(bench, second, relay, 0.2)
    assert len(pass_up(bench, relay)) == 1
    assert moved_by_round(bench) == pytest.approx(0.15, rel=1e-4)
    pass_down(bench, relay, first, second)
    assert outcomes(first) == outcomes(second) == [COUNTED]


def test_a_sum_bears_the_strictest_tier_in_it(bench, relay):
    for agent, tier in zip(
        below(bench, relay, 2), (Tier.TOP_SECRET, Tier.UNCLASSIFIED), strict=True
    ):
        send(bench, agent, relay, tier=tier)
    pass_up(bench, relay)
    (summed,) = rows(bench.hub, "updates")
    with bench.hub.read() as tx:
        body = messages.decode(Update, tx.blob(summed.blob_id))
    assert (body.tier, body.relayed) == ("top-secret", (2, 2, 200))


def test_a_bad_or_revoked_agent_is_left_out_of_the_sum(bench, relay):
    good, bad, lost = below(bench, relay, 3)
    send(bench, good, relay, 0.1)
    send(bench, bad, relay, payload=planes.pack(np.ones(PARAMETERS + 500, np.int32)))
    send(bench, lost, relay, 0.3)
    settle(relay)
    assert enrol.revoke(relay, "relay-2") == 1
    pass_up(bench, relay)
    assert moved_by_round(bench) == pytest.approx(0.05, rel=1e-4)
    pass_down(bench, relay, bad)
    assert outcomes(bad)[0][0] == "refused"


def test_what_waits_for_the_uplink_stays_bounded_and_all_of_it_counts(bench, relay):
    (agent,) = below(bench, relay, 1)
    for _ in range(30):
        send(bench, agent, relay)
        settle(relay)
        uplink.pass_up(relay, None, forced=True)
        assert len(rows(relay, "updates", state="buffered")) < uplink.MOST_BUFFERED
    assert len(rows(relay, "outbox", state=PENDING, kind="update")) == 2
    assert len(rows(relay, "blobs")) < uplink.MOST_BUFFERED + 6
    bench.carry(relay, bench.hub)
    bench.carry(bench.hub, relay)
    pass_up(bench, relay)
    assert moved_by_round(bench) == pytest.approx(0.1, rel=1e-4)
    pass_down(bench, relay, agent)
    assert outcomes(agent) == [COUNTED] * 30


def test_a_relay_that_only_hears_gives_up_its_oldest_sums(bench, relay, monkeypatch):
    monkeypatch.setattr(uplink, "MOST_BUFFERED", 1)
    direct, (agent,) = bench.agent(), below(bench, relay, 1)
    for _ in range(sums.MOST_OPEN + 1):
        send(bench, agent, relay)
        settle(relay)
        send(bench, direct, bench.hub)
        bench.aggregate()
        bench.carry(bench.hub, direct)
        pass_down(bench, relay, agent)
    assert len(rows(relay, "sums")) == sums.MOST_OPEN
    assert [state for state, _ in outcomes(agent)] == ["expired"] + ["delivered"] * sums.MOST_OPEN


def test_a_rollback_comes_down_and_expires_what_was_trained_since(bench, relay):
    (agent,) = below(bench, relay, 1)
    first = weights(agent)
    send(bench, agent, relay)
    pass_up(bench, relay)
    bench.aggregate()
    pass_down(bench, relay, agent)
    send(bench, agent, relay)
    with pytest.raises(Refused, match="top hub"):
        due.roll_back(relay, None, 0)
    due.roll_back(bench.hub, None, 0)
    pass_up(bench, relay)
    assert bench.aggregate() is None
    pass_down(bench, relay, agent)
    assert (slots(agent)["global"], weights(agent).tobytes()) == (2, first.tobytes())
    assert outcomes(agent)[1] == (
        "expired",
        "its relay's sum was expired: its base, version 1, was rolled back",
    )


def test_dropping_a_sum_tells_its_agents(bench, relay):
    (agent,) = below(bench, relay, 1)
    send(bench, agent, relay)
    (queued,) = uplink.pass_up(relay, None, forced=True)
    steering.steer_bundle(relay, queued, State.DROPPED)
    bench.carry(relay, agent)
    assert outcomes(agent) == [("refused", "its relay's sum was dropped")]


def test_a_relay_of_a_relay_is_weighed_and_answered_by_the_top(bench, relay):
    lower = bench.relay("lower", hub=relay)
    near, far = below(bench, relay, 1), below(bench, lower, 4)
    for agent in far:
        send(bench, agent, lower, 0.2)
    pass_up(bench, lower, relay)
    send(bench, near[0], relay, 0.1)
    pass_up(bench, relay)
    send(bench, bench.agent(), bench.hub, 0.1)
    assert moved_by_round(bench) == pytest.approx((4 * 0.2 + 2 * 0.1) / 6, rel=1e-4)
    pass_down(bench, relay, lower)
    bench.carry(lower, far[0])
    assert outcomes(far[0]) == [COUNTED]
    assert weights(far[0]).tobytes() == weights(bench.hub).tobytes()


def test_a_restored_relay_counts_nothing_twice_and_its_agents_are_not_blamed(bench, relay):
    one, two = below(bench, relay, 2)
    send(bench, one, relay)
    shutil.copytree(relay.paths.folder, bench.folder / "old" / "relay")
    pass_up(bench, relay)
    bench.aggregate()
    pass_down(bench, relay, one)
    bench.carry(relay, bench.hub)

    restored = bench.home("old/relay")
    send(bench, two, restored)
    pass_up(bench, restored)
    assert bench.aggregate() is None
    pass_down(bench, restored, two)
    assert outcomes(two)[0][0] == "refused"
    assert not rows(two, "facts", key="halted")
    send(bench, two, restored)
    assert pass_up(bench, restored) == []

    bench.enrol(restored)
    assert pass_up(bench, restored) == []
    send(bench, one, restored)
    pass_up(bench, restored)
    assert bench.aggregate() == 2
    for _ in range(2):
        pass_down(bench, restored, one, two)
        bench.carry(one, restored)
        bench.carry(restored, bench.hub)
    assert slots(one)["global"] == slots(two)["global"] == 2


def test_a_restored_relay_catches_up_with_an_agent_that_is_ahead(bench, relay):
    direct, (agent,) = bench.agent(), below(bench, relay, 1)
    shutil.copytree(relay.paths.folder, bench.folder / "old" / "relay")
    send(bench, direct, bench.hub)
    bench.aggregate()
    pass_down(bench, relay, agent)
    bench.carry(relay, bench.hub)
    restored = bench.home("old/relay")
    send(bench, agent, restored)
    bench.carry(restored, agent)
    bench.carry(agent, restored)
    bench.carry(restored, bench.hub)
    pass_down(bench, restored, agent)
    send(bench, agent, restored)
    pass_up(bench, restored)
    assert bench.aggregate() == 2
