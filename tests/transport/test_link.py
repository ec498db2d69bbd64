"""Two-way delivery: contacts, pacing and the gate."""

import math
import random

import pytest

from tests.transport.rig import Node, Rig
from transport.emulation import Quality
from transport.errors import TransportError
from transport.link import Contact, airtime_bytes

SLOW = Quality(9600, 1.5)
FAST = Quality(256_000, 0.7)
MEGABYTE = 1_000_000


@pytest.mark.parametrize("size", [1, 100, 1152, 1153, 5000, 64 * 1152, 64 * 1152 + 1, 200_000])
def test_bundles_cross_both_ways_once_over_a_bad_link(tmp_path, size):
    rig = Rig(tmp_path, Quality(64_000, 0.6, 0.2, 3, duplication=0.1, reordering=0.1), size)
    up = [rig.agent.queue(size), rig.agent.queue(300)]
    down = [rig.hub.queue(size)]
    rig.call()
    assert rig.drain(600)
    rig.run(60)
    assert (rig.hub.inbox, rig.agent.inbox) == (up, down)


def test_a_small_bundle_takes_one_datagram_and_one_receipt(tmp_path):
    rig = Rig(tmp_path, SLOW)
    rig.agent.queue(500)
    rig.call(60)
    rig.run(100)
    assert not rig.agent.outbox
    assert len(rig.agent.sent) == len(rig.hub.sent) == 1
    assert rig.agent.bytes_sent + rig.hub.bytes_sent <= 500 + 140
    assert rig.agent.calls["save_state"] == rig.hub.calls["save_state"] == 1
    assert rig.agent.calls["began"] == 1
    assert rig.hub.addresses_heard == [rig.agent.address]
    assert rig.agent.addresses_heard == [rig.hub.address]


@pytest.mark.parametrize("size", [200, 3000, 100_000])
@pytest.mark.parametrize("rate", [2400, 64_000])
def test_airtime_is_predicted(tmp_path, size, rate):
    rig = Rig(tmp_path, Quality(rate, 1.0))
    rig.agent.queue(size)
    rig.call()
    assert rig.drain(600)
    used = rig.agent.bytes_sent + rig.hub.bytes_sent
    assert airtime_bytes(size, rate) == pytest.approx(used, rel=0.02)


@pytest.mark.parametrize("quality", [SLOW, Quality(10e6, 0.01)])
def test_an_idle_window_costs_a_handful_of_datagrams(tmp_path, quality):
    rig = Rig(tmp_path, quality)
    rig.call(1200)
    rig.run(1100)
    assert rig.hub.link.in_contact() == {rig.agent.id}
    rig.run(200)
    assert len(rig.agent.sent) + len(rig.hub.sent) <= 7
    assert rig.agent.link.in_contact() == rig.hub.link.in_contact() == set()


def test_an_idle_day_on_an_open_link_is_cheap_and_a_model_still_comes_at_once(tmp_path):
    rig = Rig(tmp_path, SLOW)
    rig.call()
    rig.run(86_400)
    assert rig.agent.bytes_sent + rig.hub.bytes_sent < 6000
    assert rig.agent.calls["transmit"] < 100
    rig.hub.queue(1000)
    assert rig.drain(4)


def test_hellos_to_an_absent_hub_back_off(tmp_path):
    rig = Rig(tmp_path, SLOW)
    rig.loses = lambda node, datagram: True
    rig.call(1200)
    rig.run(1300)
    assert 5 <= len(rig.agent.sent) <= 11


def test_a_restarted_hub_is_called_again_by_an_idle_agent(tmp_path):
    rig = Rig(tmp_path, FAST)
    rig.call()
    rig.run(2)
    rig.hub.restart()
    rig.hub.queue(5000)
    assert rig.drain(15)


def test_opening_the_same_contact_again_sends_nothing(tmp_path):
    rig = Rig(tmp_path, SLOW)
    rig.call(60)
    for _ in range(50):
        rig.run(1)
        rig.call(60 - rig.now + 0.001)
    assert len(rig.agent.sent) == len(rig.hub.sent) == 1


@pytest.mark.parametrize("seconds", [10, 100])
def test_the_hub_learns_that_a_window_has_been_moved(tmp_path, seconds):
    rig = Rig(tmp_path, SLOW)
    rig.hub.queue(MEGABYTE)
    rig.call(50)
    rig.run(5)
    rig.call(seconds)
    rig.run(200)
    assert seconds < rig.hub.sent[-1].at < 5 + seconds


@pytest.mark.parametrize("direction", ["up", "down"])
def test_nothing_outruns_the_rate_the_datagram_size_or_the_window(tmp_path, direction):
    rig = Rig(tmp_path, Quality(9600, 1.5, 0.2))
    sender, _ = rig.ends(direction)
    sender.queue(MEGABYTE)
    rig.call(60, datagram_bytes=128)
    rig.run(200)
    for node in (rig.agent, rig.hub):
        assert max(len(sent.datagram) for sent in node.sent) <= 128
        assert node.sent[-1].at + node.sent[-1].size / 1200 + 0.75 <= 60
        busy_until = 0
        for sent in node.sent:
            assert busy_until - sent.at <= 0.021
            busy_until = max(busy_until, sent.at) + sent.size / 1200
    assert sender.bytes_sent > 0.85 * 60 * 1200


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("allowance", [600, 20_000])
def test_an_allowance_limits_both_ends_together(tmp_path, direction, allowance):
    rig = Rig(tmp_path, SLOW)
    sender, receiver = rig.ends(direction)
    data = sender.queue(allowance * 2)
    rig.call(300, byte_allowance=allowance)
    rig.run(400)
    assert allowance / 3 < rig.agent.bytes_sent + rig.hub.bytes_sent <= allowance
    for _ in range(12):
        rig.call(300, byte_allowance=allowance)
        rig.run(400)
    assert receiver.inbox == [data]


@pytest.mark.parametrize(
    ("quality", "least"),
    [
        (Quality(2400, 2.0, 0.1), 0.75),
        (Quality(9600, 1.5), 0.92),
        (Quality(9600, 1.5, 0.2), 0.88),
        (Quality(64_000, 2.0, 0.2, burst=4), 0.85),
    ],
)
def test_goodput(tmp_path, quality, least):
    seconds = []
    for seed in range(6):
        rig = Rig(tmp_path / str(seed), quality, seed)
        rig.agent.queue(int(60 * quality.rate_bps / 8 * (1 - quality.loss)))
        rig.call()
        assert rig.run(600, lambda rig=rig: rig.hub.inbox)
        seconds.append(rig.now)
    assert 60 * len(seconds) / sum(seconds) >= least


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("planned", [64_000, 1_000_000])
def test_the_sender_backs_off_on_a_link_slower_than_planned(tmp_path, direction, planned):
    rig = Rig(tmp_path, Quality(32_000, 0.6, 0.02))
    sender, _ = rig.ends(direction)
    sender.queue(500_000)
    rig.call(rate_bps=planned)
    assert rig.drain(500_000 * 8 / 32_000 / 0.75)
    # The first two seconds go out at the planned rate, before any report can show the queue.
    assert sender.bytes_sent < 1.15 * 500_000 + 2 * planned / 8


def test_the_pace_recovers_with_the_link(tmp_path):
    rig = Rig(tmp_path, Quality(16_000, 0.6))
    rig.agent.queue(2 * MEGABYTE)
    rig.call(rate_bps=64_000)
    rig.run(60)
    rig.set_quality(Quality(64_000, 0.6))
    rig.run(90)
    before = rig.agent.bytes_sent
    rig.run(20)
    assert rig.agent.bytes_sent - before > 0.95 * 20 * 8000


def test_a_longer_route_is_not_taken_for_congestion_for_long(tmp_path):
    rig = Rig(tmp_path, Quality(64_000, 0.1))
    rig.agent.queue(2 * MEGABYTE)
    rig.call()
    rig.run(10)
    rig.set_quality(Quality(64_000, 2.0))
    rig.run(120)
    before = rig.agent.bytes_sent
    rig.run(20)
    assert rig.agent.bytes_sent - before > 0.95 * 20 * 8000


def test_brief_delays_are_not_taken_for_congestion(tmp_path):
    rig = Rig(tmp_path, Quality(2e6, 0.2, 0.1))
    channel = rig._channels[rig.agent]
    carry = channel.carry
    # What is due in the first 0.2 s of each second is held until then.
    channel.carry = lambda *sent: [max(at, at // 1 + 0.2) for at in carry(*sent)]
    rig.agent.queue(3 * MEGABYTE)
    rig.call()
    rig.run(10)
    assert rig.agent.bytes_sent > 0.98 * 10 * 250_000


@pytest.mark.parametrize("round_trip", [0.01, 4.0])
def test_an_unknown_round_trip_is_measured(tmp_path, round_trip):
    rig = Rig(tmp_path, Quality(64_000, round_trip, 0.05))
    rig.agent.queue(400_000)
    rig.call(round_trip=None)
    assert rig.drain(70)


def test_a_shut_gate_loses_nothing_and_is_asked_once_a_second(tmp_path):
    rig = Rig(tmp_path, SLOW)
    rig.agent.queue(3000)
    rig.agent.gate_open = False
    rig.call(byte_allowance=4000)
    rig.run(100)
    assert rig.agent.calls["transmit"] <= 102
    assert rig.agent.calls["began"] == 0
    rig.agent.gate_open = True
    assert rig.drain(10)
    assert len(rig.agent.sent) == 3


def test_an_error_in_the_store_reaches_the_owner_and_the_link_carries_on(tmp_path):
    def fail(*_):
        raise RuntimeError("database is locked")

    rig = Rig(tmp_path, SLOW)
    rig.agent.queue(3000)
    rig.agent.read = fail
    rig.call()
    with pytest.raises(RuntimeError, match="locked"):
        rig.run(10)
    del rig.agent.read
    assert rig.drain(10)


def test_the_hubs_gate_can_learn_the_callers_rate(tmp_path):
    rig = Rig(tmp_path, SLOW)
    rig.call()
    rig.run(5)
    rig.hub.queue(100)
    rates = []
    rig.hub.link.transmit(rig.now, lambda peer, *_: rates.append(rig.hub.link.rate_bps(peer)))
    assert rates == [9600]


def test_a_closed_agent_says_nothing_but_still_takes_data_in(tmp_path):
    rig = Rig(tmp_path, SLOW)
    rig.call(600)
    rig.run(5)
    rig.agent.link.close(rig.hub.id)
    model = rig.hub.queue(5000)
    rig.run(700)
    assert len(rig.agent.sent) == 1
    assert rig.agent.inbox == [model]
    rig.call(600)
    assert rig.drain(3)


def test_one_hub_keeps_many_agents_apart(tmp_path):
    rng = random.Random(0)
    hub = Node(("hub", 1), tmp_path / "hub", rng, answers=True)
    agents = [Node(("agent", n), tmp_path / str(n), rng, answers=False) for n in range(400)]
    short_ids = {(agent.id[0] | 0x80, agent.id[1]) for agent in agents}
    assert len(short_ids) < len(agents), "some agents must share a short header"
    nodes = {node.address: node for node in (hub, *agents)}
    for agent in agents:
        hub.members[agent.id] = agent.identity.public
        agent.members[hub.id] = hub.identity.public
        agent.link.open(hub.id, Contact(hub.address, 9600, 100.0), 0.0)
    updates = set()
    for now in range(4):
        if now == 2:
            updates = {agent.queue(100) for agent in agents}
        for node in nodes.values():

            def send(_, datagram, address, node=node, now=now):
                nodes[address].link.receive(datagram, node.address, now)
                return True

            node.link.transmit(now, send)
    assert set(hub.inbox) == updates
    assert not any(agent.outbox for agent in agents)


def test_a_run_repeats_exactly_from_its_seed(tmp_path):
    def trace(folder):
        rig = Rig(folder, Quality(64_000, 0.5, 0.2, 3, 0.1, 0.1), seed=5)
        rig.agent.queue(50_000)
        rig.hub.queue(50_000)
        rig.call()
        assert rig.drain(100)
        return rig.agent.sent + rig.hub.sent

    assert trace(tmp_path / "first") == trace(tmp_path / "second")


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"rate_bps": 0}, "rate"),
        ({"rate_bps": math.nan}, "rate"),
        ({"ends_at": math.nan}, "end"),
        ({"round_trip": -1}, "round trip"),
        ({"datagram_bytes": 64}, "128 to"),
        ({"one_way_loss": 1.0}, "below 1"),
    ],
)
def test_impossible_contacts_are_refused(terms, cause):
    with pytest.raises(TransportError, match=cause):
        Contact(**{"address": None, "rate_bps": 9600, "ends_at": 1.0} | terms)
