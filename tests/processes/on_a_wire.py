"""Silence, as the far end of a link sees it. test_silence_on_a_wire.py runs this in namespaces."""

import os
import signal
import time
from contextlib import ExitStack

import pytest

from edge_agent.cli import emcon
from edge_agent.demo.cast import Process
from edge_agent.hub import pushes
from edge_agent.steering import change_setting, set_paused
from tests.processes.field import command, listening
from tests.processes.wire import FAR, KERNEL_KINDS, Wire, install_firewall, on_the_vehicle, shell
from tests.support import Bench, recipe_of, rows, slots, train, wait_for, weights
from transport.backlog import unsent_bytes

RECIPE = recipe_of("nn.Sequential(nn.Linear(8, 400), nn.Linear(400, 400), nn.Linear(400, 3))")
SETTINGS = {
    "link": {"listen": f"{FAR}:4720"},
    "aggregation": {"buffer": 2},
    "codec": {"uplink_step": 1},
    "push": {"bytes_per_day": 0},
}
QUIET_SECONDS = 2.5  # The daemon looks at everything again at least this often.


class Vehicle:
    """An agent with an update to send, which knows its hub by name."""

    def __init__(self, folder, cleanup):
        self.bench = Bench(folder, RECIPE, real_time=True, **SETTINGS)
        self.hub, self.home = self.bench.hub, self.bench.agent(records=300)
        self.update_bytes = train(self.home)["bytes"]
        change_setting(self.home, "link.hub", "hub.example:4720")
        change_setting(self.home, "deploy.automatic", "false")
        set_paused(self.home, True)
        self.daemon, hub_daemon = Process(self.home), Process(self.hub)
        for daemon in self.daemon, hub_daemon:
            cleanup.callback(daemon.stop)
        listening(hub_daemon)

    def start(self):
        with on_the_vehicle():
            listening(self.daemon)

    def command(self, *words):
        with on_the_vehicle():
            assert "warning" not in command(self.home, *words)

    def send_part(self, wire, rate):
        self.command("window", "add", "--always", "--rate", rate)
        self.start()
        wait_for(lambda: wire.udp_bytes_up > self.update_bytes / 4)

    def push_model(self):
        pushes.request(self.hub, "truck", 1e6, None)
        self.hub.paths.ring()
        wait_for(lambda: not any(member.push_rate for member in rows(self.hub, "members")))

    def update_state(self):
        return rows(self.home, "outbox", kind="update")[0].state


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def wire(cleanup):
    return Wire(cleanup)


@pytest.fixture
def vehicle(tmp_path, cleanup, wire):
    return Vehicle(tmp_path, cleanup)


@pytest.mark.long
@pytest.mark.parametrize("has_firewall", [False, True])
def test_silence_in_mid_transfer(vehicle, wire, cleanup, has_firewall):
    bench = vehicle.bench
    if has_firewall:
        change_setting(vehicle.home, "emcon.command", install_firewall(bench.folder, cleanup))
    vehicle.send_part(wire, "16kbit")
    vehicle.command("emcon", "set", "silent")
    up_before, down_before = wire.seen()
    assert up_before.keys() >= {"udp", "dns", "arp"}
    assert not rows(vehicle.hub, "updates")
    wire.provoke_kernel()
    time.sleep(QUIET_SECONDS)

    # The hub sends a model while the daemon is dead, and again once it is back.
    vehicle.daemon.stop(signal.SIGKILL)
    assert bench.round(bench.agent("talker", 300)) == 1
    vehicle.push_model()
    vehicle.start()
    vehicle.push_model()
    wait_for(lambda: slots(vehicle.home)["global"] == 1)
    assert weights(vehicle.home).tobytes() == weights(vehicle.hub).tobytes()
    wire.provoke_kernel()
    time.sleep(QUIET_SECONDS)

    up, down = wire.seen()
    print(f"from the vehicle before silence: {up_before}; in silence: {up - up_before}")
    print(f"towards it in silence: {down - down_before}")
    assert (up - up_before).keys() == (set() if has_firewall else KERNEL_KINDS)

    sent_before = wire.udp_bytes_up
    vehicle.command("window", "add", "--always", "--rate", "128kbit")
    vehicle.command("emcon", "set", "open")
    wait_for(lambda: vehicle.update_state() != "waiting")
    print(f"an update of {vehicle.update_bytes} bytes took {wire.udp_bytes_up} in all")
    assert wire.seen()[0]["dns"] > up["dns"]
    assert wire.udp_bytes_up - sent_before < vehicle.update_bytes
    assert len(rows(vehicle.hub, "updates", peer_id=vehicle.home.identity.public.node_id)) == 1


def test_silence_on_a_radio_that_is_slower_than_its_window_says(vehicle, wire):
    """Datagrams then wait in the kernel, which sends them whatever the orders."""
    shell("tc -n vehicle qdisc add dev radio0 root tbf rate 48kbit burst 1600 limit 1mb")
    vehicle.send_part(wire, "2Mbit")
    vehicle.command("emcon", "set", "silent")
    before = wire.seen()[0]
    time.sleep(QUIET_SECONDS)
    print(f"from the vehicle before silence: {before}; in silence: {wire.seen()[0] - before}")
    assert wire.seen()[0]["udp"] == before["udp"]


@pytest.mark.parametrize(
    ("edge", "rate", "seconds"),
    [
        ("silence", "24kbit", 9),
        pytest.param("window", "24kbit", 9, marks=pytest.mark.long),
        pytest.param("silence", "2400bit", 30, marks=pytest.mark.long),
    ],
)
def test_a_slow_radio_has_sent_everything_by_a_time_that_was_known(
    vehicle, wire, edge, rate, seconds
):
    shell(f"tc -n vehicle qdisc add dev radio0 root tbf rate {rate} burst 1600 limit 1mb")
    vehicle.start()
    now = int(time.time())
    ends_at, when = now + seconds, ["--start", str(now), "--end", str(now + seconds)]
    if edge == "silence":
        vehicle.command("emcon", "set", "silent", "--from", str(ends_at), "--for", "1h")
        when = ["--always"]
    vehicle.command("window", "add", *when, "--rate", "256kbit")
    time.sleep(max(0, ends_at - time.time()))
    before = wire.seen()[0]["udp"]
    time.sleep(2 * QUIET_SECONDS)
    print(f"{before} datagrams before the {edge}'s edge, {wire.seen()[0]['udp'] - before} after")
    assert wire.seen()[0]["udp"] == before > 0
    assert vehicle.update_state() == "waiting"


@pytest.mark.long
def test_a_radio_that_is_stuck_gets_a_warning(vehicle, cli, monkeypatch):
    shell("tc -n vehicle qdisc add dev radio0 root tbf rate 8bit burst 4000 limit 1mb")
    vehicle.command("window", "add", "--always", "--rate", "2Mbit", "--hub", f"{FAR}:4720")
    vehicle.start()
    monkeypatch.setattr(emcon, "_DRAIN_PATIENCE", 0.2)
    with on_the_vehicle():
        wait_for(lambda: unsent_bytes(os.getuid()) > 10_000)
        assert "turn the radio off" in cli(vehicle.home, "emcon", "set", "silent")
