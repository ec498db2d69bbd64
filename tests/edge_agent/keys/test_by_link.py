"""Real nodes on virtual time, over a link that loses datagrams."""

import random
import shutil
from pathlib import Path

import pytest

from edge_agent.node import emcon, keys, windows
from edge_agent.simulator.host import Host
from edge_agent.simulator.world import World
from edge_agent.steering import change_setting, set_paused
from edge_agent.worker import recipes
from scheduler.emcon import SILENT
from scheduler.units import DAY, HOUR
from scheduler.windows import Radio, Repeating
from tests.edge_agent.relay.steps import outcomes, queue
from tests.support import rows, slots
from transport.channel import herald, read_herald
from transport.identity import Identity
from transport.lineage import Lineage
from transport.rotation import rotated

LASTS = 300


class Pair:
    def __init__(self, bench, loss=0.0, datagram_bytes=None, seed=0):
        self.world, self.hosts, self.sent = World(bench.clock.wall, seed), {}, []
        self._loss, self._chance, agent = loss, random.Random(seed), bench.agent()
        radio = Radio(9600, datagram_bytes=datagram_bytes, hub="127.0.0.1:1")
        with agent.write() as tx:
            windows.add(tx, [(Repeating(self.world.start + HOUR, LASTS, 6 * HOUR), radio)])
        set_paused(agent, True)
        self.hub, self.agent = self.add(bench.hub.paths.folder), self.add(agent.paths.folder)

    def add(self, folder):
        host = Host(self.world, folder.name, folder, ("127.0.0.1", len(self.hosts) + 1))
        host.emit = lambda datagram, to: self._carry(host, datagram, to)
        host.make_learner = lambda: recipes.learner_of(host.home)
        self.hosts[host.address] = host
        host.start()
        return host

    def rotate(self, host, times=1):
        for _ in range(times):
            keys.rotate(host.home)
            host.ring()

    def run(self, seconds):
        self.sent.clear()
        self.world.run_until(self.world.now + seconds)

    def _carry(self, sender, datagram, to):
        self.sent.append((sender, self.hosts[to], datagram))
        if self._chance.random() >= self._loss:
            self.world.after(0.1, lambda: self.hosts[to].receive(datagram, sender.address))


@pytest.mark.parametrize(("at_hub", "at_agent"), [(1, 0), (0, 1), (12, 3)])
@pytest.mark.parametrize(("loss", "datagram_bytes"), [(0, None), (0.2, None), (0.05, 128)])
def test_both_ends_follow_in_one_window(bench, at_hub, at_agent, loss, datagram_bytes):
    pair = Pair(bench, loss, datagram_bytes)
    queue(pair.agent.home)
    pair.rotate(pair.hub, at_hub)
    pair.rotate(pair.agent, at_agent)
    pair.run(2 * HOUR)
    assert outcomes(pair.agent.home) == [("counted", "it went into version 1")]
    assert len(rows(pair.hub.home, "updates")) == 1
    assert max(len(datagram) for *_, datagram in pair.sent) <= (datagram_bytes or 1232)
    assert [peer.followed for peer in rows(pair.hub.home, "peers")] == [at_hub]
    assert [peer.followed for peer in rows(pair.agent.home, "peers")] == [at_agent]


def test_heralds_end_and_old_keys_go_once_both_have_followed(bench):
    pair = Pair(bench)
    pair.rotate(pair.hub)
    pair.rotate(pair.agent)
    pair.run(2 * HOUR)
    assert {sender for sender, _, data in pair.sent if data[0] == 2} == {pair.hub, pair.agent}
    pair.run(keys.KEPT_AFTER_USE + DAY)
    assert pair.sent
    assert not [data for *_, data in pair.sent if data[0] == 2]
    assert pair.hub.home.identity.retired_seeds == pair.agent.home.identity.retired_seeds == ()


@pytest.mark.parametrize("moment", [0.05, 0.2, 0.4, 0.6, 1.0, 3.2, 3.5])
@pytest.mark.parametrize("who", ["hub", "agent"])
def test_a_rotation_during_a_contact_loses_and_repeats_nothing(bench, who, moment):
    pair = Pair(bench)
    queue(pair.agent.home)
    queue(pair.agent.home)
    pair.run(HOUR + moment)
    pair.rotate(getattr(pair, who))
    pair.run(HOUR)
    assert [state for state, _ in outcomes(pair.agent.home)] == ["counted"] * 2
    assert [update.state for update in rows(pair.hub.home, "updates")] == ["counted"] * 2
    assert slots(pair.agent.home)["global"] == slots(pair.hub.home)["global"]


@pytest.mark.parametrize("seed", range(3))
def test_an_agent_that_only_listens_follows_for_weeks(bench, seed):
    other = bench.agent("other")
    pair = Pair(bench, seed=seed)
    pair.run(2 * HOUR)
    emcon.set_standing(pair.agent.home.orders, SILENT)
    pair.rotate(pair.agent)
    pair._loss = 0.3
    for version in (1, 2, 3):
        pair.rotate(pair.hub, 2)
        queue(other)
        bench.carry(other, pair.hub.home)
        pair.hub.ring()
        pair.run(7 * DAY)
        assert slots(pair.agent.home)["deployed"] == version
        assert pair.agent not in [sender for sender, *_ in pair.sent]


def test_a_copied_key_gets_no_answer_once_its_successor_is_known(bench):
    pair = Pair(bench)
    shutil.copytree(pair.agent.home.paths.folder, bench.folder / "thief")
    pair.rotate(pair.agent)
    pair.run(2 * HOUR)
    thief = pair.add(bench.folder / "thief")
    queue(thief.home)
    for rotations in (0, 1):
        pair.rotate(thief, rotations)
        pair.run(DAY)
        assert thief in [sender for sender, *_ in pair.sent]
        assert thief not in [recipient for _, recipient, _ in pair.sent]
    assert not rows(pair.hub.home, "updates")


def test_a_hub_restored_from_before_an_agents_rotation_follows_again(bench):
    pair = Pair(bench)
    database = pair.hub.home.paths.database
    backup = database.read_bytes()
    pair.rotate(pair.agent)
    pair.run(2 * HOUR)
    pair.hub.kill(power_cut=True)
    database.write_bytes(backup)
    pair.hub.boot()
    queue(pair.agent.home)
    pair.run(DAY)
    assert outcomes(pair.agent.home) == [("counted", "it went into version 1")]


def test_an_agent_restored_from_before_a_hubs_rotation_follows_again_by_courier(bench):
    pair = Pair(bench)
    database = pair.agent.home.paths.database
    backup = database.read_bytes()
    pair.rotate(pair.hub)
    pair.run(2 * HOUR)
    pair.agent.kill(power_cut=True)
    database.write_bytes(backup)
    pair.agent.boot()
    queue(pair.agent.home)
    pair.run(DAY)
    assert {sender for sender, *_ in pair.sent} == {pair.agent}
    bench.carry(pair.hub.home, pair.agent.home)
    pair.agent.ring()
    pair.run(DAY)
    assert outcomes(pair.agent.home) == [("counted", "it went into version 1")]


def test_forged_heralds_and_replays_get_no_answer_and_cost_no_disk(bench):
    pair = Pair(bench)
    hub, agent = pair.hub, pair.agent
    recorded = []
    for _ in range(2):
        queue(agent.home)
        pair.run(6 * HOUR)
        recorded += [data for sender, _, data in pair.sent if sender is agent]
        pair.rotate(agent)
        pair.rotate(hub)
    assert any(map(read_herald, recorded))
    stranger = rotated(Identity.generate())
    chain = Lineage.of(stranger).chain
    forged = [
        herald(claimed.public.node_id, piece)
        for claimed in (stranger, agent.home.identity)
        for piece in (chain, chain[:64], chain[64:], chain[:5], bytes(1152))
    ]

    def disk():
        files = filter(Path.is_file, hub.home.paths.folder.rglob("*"))
        return {path: path.read_bytes() for path in files}

    pair.run(1)
    before = disk()
    for datagram in forged + recorded:
        hub.receive(datagram, agent.address)
    pair.run(60)
    assert not pair.sent
    assert disk() == before


def test_a_demand_stops_a_transfer_that_has_begun(bench):
    pair = Pair(bench)
    queue(pair.agent.home, payload=random.Random(0).randbytes(60_000))
    pair.run(HOUR + 10)
    assert rows(pair.agent.home, "outbox", kind="update")[0].begun
    change_setting(pair.agent.home, "attestation.measurements", "5a" * 48)
    pair.agent.ring()
    pair.run(DAY)
    assert sum(len(data) for sender, _, data in pair.sent if sender is pair.agent) < 5000
    assert not rows(pair.hub.home, "updates")


def test_the_last_contact_follows_each_delivery_within_a_window(bench):
    pair = Pair(bench)
    pair.run(HOUR + 20)
    queue(pair.agent.home)
    pair.agent.ring()
    queued_at = pair.world.start + pair.world.now
    pair.run(30)
    for host in (pair.hub, pair.agent):
        assert rows(host.home, "peers")[0].last_contact_at >= queued_at
