"""Three real nodes on virtual time, with every datagram noted."""

import pytest

from edge_agent.node import emcon, windows
from edge_agent.simulator.host import Host
from edge_agent.simulator.world import World
from edge_agent.steering import set_paused
from edge_agent.worker import recipes
from scheduler.emcon import OPEN, SILENT
from scheduler.units import DAY, HOUR
from scheduler.windows import Radio, Repeating
from tests.edge_agent.relay.steps import outcomes, queue
from tests.support import rows, slots

UPLINK_OPENS, LASTS = 6 * HOUR, 300


class Tiers:
    def __init__(self, bench, allowance=None):
        relay = bench.relay()
        homes = {"hub": bench.hub, "relay": relay}
        homes |= {name: bench.agent(name, hub=relay) for name in ("truck", "absent")}
        self.world, self.hosts, self.sent = World(bench.clock.wall, 0), {}, []
        for port, name in enumerate(("hub", "relay", "truck"), 1):
            homes[name].close()
            host = Host(self.world, name, homes[name].paths.folder, ("127.0.0.1", port))
            host.emit = lambda datagram, to, host=host: self._carry(host, datagram, to)
            host.make_learner = lambda host=host: recipes.learner_of(host.home)
            self.hosts[host.address] = host
        self.top, self.relay, self.agent = self.hosts.values()
        start = self.world.start
        for host, rule, radio in [
            (
                self.relay,
                Repeating(start + UPLINK_OPENS, LASTS, DAY),
                Radio(9600, byte_allowance=allowance, hub="127.0.0.1:1"),
            ),
            (self.agent, Repeating(start + HOUR, LASTS, 3 * HOUR), Radio(9600, hub="127.0.0.1:2")),
        ]:
            with host.home.write() as tx:
                windows.add(tx, [(rule, radio)])
        set_paused(self.agent.home, True)
        for host in self.hosts.values():
            host.start()

    def times(self, sender, recipient):
        return [at for at, *ends in self.sent if ends == [sender, recipient]]

    def order(self, host, level):
        emcon.set_standing(host.home.orders, level)
        host.ring()

    def _carry(self, sender, datagram, to):
        self.sent.append((self.world.now, sender, self.hosts[to]))
        self.world.after(0.1, lambda: self.hosts[to].receive(datagram, sender.address))


def test_it_collects_at_any_time_and_calls_its_hub_only_in_a_window(bench):
    tiers = Tiers(bench)
    for hour in (0, 3):
        queue(tiers.agent.home)
        tiers.world.run_until((hour + 2) * HOUR)
        tiers.relay.kill(power_cut=True)
        tiers.relay.boot()
    assert [state for state, _ in outcomes(tiers.agent.home)] == ["delivered"] * 2
    assert not tiers.times(tiers.relay, tiers.top)

    tiers.world.run_until(3 * DAY)
    assert outcomes(tiers.agent.home) == [("counted", "it went into version 1")] * 2
    assert slots(tiers.agent.home)["deployed"] == 1
    assert len(rows(tiers.top.home, "updates")) == 1
    assert all(0 <= at % DAY - UPLINK_OPENS < LASTS for at in tiers.times(tiers.relay, tiers.top))


@pytest.mark.parametrize("silent_from", [0, 2 * HOUR])
def test_silence_stops_both_directions(bench, silent_from):
    tiers = Tiers(bench)
    queue(tiers.agent.home)
    tiers.world.run_until(silent_from)
    tiers.order(tiers.relay, SILENT)
    tiers.sent.clear()
    tiers.world.run_until(DAY)
    assert tiers.times(tiers.agent, tiers.relay)
    assert not tiers.times(tiers.relay, tiers.agent) + tiers.times(tiers.relay, tiers.top)
    tiers.order(tiers.relay, OPEN)
    tiers.world.run_until(2 * DAY)
    assert outcomes(tiers.agent.home) == [("counted", "it went into version 1")]


def test_a_silent_agent_is_pushed_the_tops_model_outside_the_uplink_window(bench):
    tiers = Tiers(bench, allowance=3000)
    queue(tiers.agent.home)
    tiers.world.run_until(2 * HOUR)
    tiers.order(tiers.agent, SILENT)
    tiers.world.run_until(12 * HOUR)
    assert slots(tiers.agent.home)["deployed"] == 1
    assert max(tiers.times(tiers.agent, tiers.relay)) < 2 * HOUR
