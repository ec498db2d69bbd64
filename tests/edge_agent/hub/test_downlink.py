import math

import cbor2
import pytest

from edge_agent.codec import lattice
from edge_agent.hub import deltas
from edge_agent.hub.schedules import NextOpenings
from edge_agent.node.versions import Damaged
from store import schema
from tests.support import rows, settle, slots, train, weights


@pytest.fixture
def made(monkeypatch):
    """Every delta that is encoded."""
    made, encode = [], lattice.delta
    monkeypatch.setattr(deltas, "_made", {})
    monkeypatch.setattr(lattice, "delta", lambda *ends: made.append(encode(*ends)) or made[-1])
    return made


def publish(bench, agent):
    train(agent)
    bench.carry(agent, bench.hub)
    return bench.aggregate()


def test_agents_that_hold_one_version_share_a_delta_and_all_get_the_newest(bench, made):
    worker, *agents = bench.agent(records=200), bench.agent("a"), bench.agent("b")
    publish(bench, worker)
    agents += [bench.agent("c"), bench.agent("d")]
    assert publish(bench, worker) == 2
    for agent in agents:
        bench.carry(bench.hub, agent)
        settle(agent)
        assert slots(agent)["global"] == 2
        assert (weights(agent) == weights(bench.hub)).all()
    assert len(made) == 2


def test_deltas_are_kept_only_within_their_room_and_for_one_target(bench, made, monkeypatch):
    worker = bench.agent(records=200)
    for _ in range(3):
        publish(bench, worker)
    zero, one, two, three = rows(bench.hub, "versions")
    with bench.hub.read() as tx:
        deltas.between(tx, zero, two)
        kept = [deltas.between(tx, start, three) for start in (zero, one)]
        assert list(deltas._made.values()) == kept
        monkeypatch.setattr(deltas, "KEPT_BYTES", 1)
        last = deltas.between(tx, two, three)
    assert list(deltas._made.values()) == [last]


def test_a_remembered_opening_follows_the_schedule_and_the_clock_both_ways():
    def daily(start):
        return cbor2.dumps([1, [[[start, 600, 86_400], 9600, None, None, None]], []])

    openings = NextOpenings()
    for stored, now, expected in [
        (None, 0, math.inf),
        (daily(5000), 0, 5000),
        (daily(5000), 4999, 5000),
        (daily(5000), 5100, 5100),
        (daily(5000), 5700, 91_400),
        (daily(5000), 100, 5000),
        (daily(2000), 100, 2000),
    ]:
        assert openings.next(b"agent", stored, now) == expected


@pytest.mark.parametrize("rotten", [0, 1])
def test_no_delta_is_made_from_or_to_a_version_that_is_not_as_signed(bench, made, rotten):
    publish(bench, bench.agent(records=200))
    ends = rows(bench.hub, "versions")
    with bench.hub.write() as tx:
        other = tx.blob(ends[1 - rotten].weights_id)
        tx.update(schema.blobs, {"id": ends[rotten].weights_id}, data=other)
        with pytest.raises(Damaged, match=f"version {rotten}"):
            deltas.between(tx, *ends)
