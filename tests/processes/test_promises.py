"""The five promises, kept by real processes over real sockets."""

import os
import signal
import socket
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import safetensors.numpy

from edge_agent.demo.cast import Process
from edge_agent.hub import enrol as hub_enrol
from edge_agent.steering import change_setting, set_paused
from tests.processes.field import command
from tests.support import blobs, recipe_of, rows, slots, train, wait_for

LARGE = recipe_of("nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 3))")
SLOW = "\n".join(
    [
        "import time",
        recipe_of("nn.Linear(8, 3)"),
        "def loss(output, target):",
        "    time.sleep(0.1)",
        "    return nn.functional.cross_entropy(output, target, reduction='none')",
    ]
)
# How long to listen for packets that must not come.
QUIET_SECONDS = 2.5


def with_update(field):
    field.bench.add(field.agent, *blobs(300))
    return train(field.agent)["bytes"]


def open_link(field, rate="64kbit"):
    command(field.agent, "window", "add", "--always", "--rate", rate)


def update_states(home):
    return [row.state for row in rows(home, "outbox", kind="update")]


def children(daemon):
    pid = daemon.pid
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def test_silence_holds_mid_transfer_and_across_a_kill_and_the_transfer_resumes(field):
    field = field(LARGE, rate=24_000, aggregation={"buffer": 2}, codec={"uplink_step": 3})
    field.bench.agent("absent")
    size = with_update(field)
    open_link(field, "24kbit")
    field.start(field.agent_daemon)
    wait_for(lambda: field.radio.bytes > size / 3)

    # The order must not wait for the database.
    with closing(sqlite3.connect(field.agent.paths.database, isolation_level=None)) as database:
        database.execute("BEGIN IMMEDIATE")
        command(field.agent, "emcon", "set", "silent")
    packets = field.packets_from_agent()
    time.sleep(QUIET_SECONDS)
    field.agent_daemon.stop(signal.SIGKILL)
    field.start(field.agent_daemon)
    time.sleep(QUIET_SECONDS)
    assert field.packets_from_agent() == packets
    assert rows(field.hub, "updates") == []
    (waiting,) = (
        row for row in command(field.agent, "outbox", "list", "--json") if row["kind"] == "update"
    )
    assert "silent" in waiting["reason"]
    assert any("silent" in entry["message"] for entry in command(field.agent, "log", "--json"))

    command(field.agent, "emcon", "set", "open")
    wait_for(lambda: update_states(field.agent) == ["delivered"])
    assert field.radio.bytes < 1.3 * size
    assert len(rows(field.hub, "updates")) == 1


def test_nothing_is_sent_until_a_window_opens_or_after_it_is_removed(field):
    field = field(LARGE, rate=9600)
    with_update(field)
    field.start(field.agent_daemon)
    command(field.agent, "window", "add", "--start", "+1h", "--end", "+2h", "--rate", "9.6kbit")
    time.sleep(QUIET_SECONDS)
    assert field.packets_from_agent() == 0
    command(field.agent, "window", "add", "--start", "now", "--end", "+30m", "--rate", "9.6kbit")
    wait_for(lambda: field.packets_from_agent() > 2)
    command(field.agent, "window", "remove", "2")
    assert "next window opens" in command(field.agent, "status", "--json")["why_not"]
    packets = field.packets_from_agent()
    time.sleep(QUIET_SECONDS)
    assert field.packets_from_agent() == packets


def test_a_run_that_is_killed_stays_charged_once_and_is_finished(field):
    field = field(SLOW, training={"steps": 30})
    field.bench.add(field.agent, *blobs(300))
    set_paused(field.agent, False)
    field.start(field.agent_daemon)
    wait_for(lambda: rows(field.agent, "charges"))
    (worker,) = children(field.agent_daemon)
    assert "libtorch" not in Path(f"/proc/{field.agent_daemon.pid}/maps").read_text()
    assert os.getpriority(os.PRIO_PROCESS, worker) > os.getpriority(os.PRIO_PROCESS, 0)

    os.kill(worker, signal.SIGKILL)
    (second,) = wait_for(lambda: [pid for pid in children(field.agent_daemon) if pid != worker])
    field.agent_daemon.stop(signal.SIGKILL)
    wait_for(lambda: not is_alive(second))
    assert update_states(field.agent) == []
    (before,) = command(field.agent, "budget", "--json")

    field.start(field.agent_daemon)
    wait_for(lambda: update_states(field.agent))
    (after,) = command(field.agent, "budget", "--json")
    assert after == before
    assert [run["steps"] for run in after["runs"]] == [30]


def test_an_update_counts_once_through_loss_and_a_killed_hub_and_the_model_is_the_hub_s(
    field, tmp_path
):
    field = field(LARGE, loss=0.1)
    change_setting(field.hub, "link.listen", "{}:{}".format(*field.hub_address))
    change_setting(field.agent, "deploy.tolerance", "1")
    size = with_update(field)
    first_model = field.agent.paths.deployed.read_bytes()
    open_link(field)
    field.start(field.agent_daemon)
    wait_for(lambda: field.radio.bytes > size / 2)
    field.hub_daemon.stop(signal.SIGKILL)
    field.start(field.hub_daemon)

    def newly_deployed():
        assert safetensors.numpy.load_file(field.agent.paths.deployed)
        return field.agent.paths.deployed.read_bytes() != first_model

    wait_for(newly_deployed)
    assert update_states(field.agent) == ["counted"]
    fleet = command(field.hub, "hub", "status", "--json")
    assert (fleet["version"], fleet["agents"][0]["updates_received"]) == (1, 1)
    command(field.hub, "model", "export", tmp_path / "hub.safetensors")
    assert field.agent.paths.deployed.read_bytes() == (tmp_path / "hub.safetensors").read_bytes()
    command(field.agent, "model", "rollback")
    assert field.agent.paths.deployed.read_bytes() == first_model


def test_the_daemons_learn_round_after_round_unattended(field):
    field = field(training={"min_interval": "0s"}, privacy={"runs_per_record": 2})
    field.bench.add(field.agent, *blobs(500))
    open_link(field)
    field.start(field.agent_daemon)
    command(field.agent, "resume")
    wait_for(lambda: slots(field.agent)["global"] == 2)
    assert "budget" in command(field.agent, "train", status=3)


def test_a_silent_agent_takes_two_models_through_heavy_loss_without_a_packet(field):
    field = field(loss=0.3, push={"loss": 0.6})
    talker = field.bench.agent("talker", 300)
    change_setting(field.agent, "deploy.tolerance", "1")
    open_link(field)
    field.start(field.agent_daemon)
    wait_for(
        lambda: rows(field.hub, "members", peer_id=field.agent.identity.public.node_id)[0].schedule
    )
    command(field.agent, "emcon", "set", "silent")
    packets = field.packets_from_agent()

    field.bench.round(talker)
    field.hub.paths.ring()
    wait_for(lambda: slots(field.agent)["deployed"] == 1)
    change_setting(field.hub, "push.bytes_per_day", "0")
    field.bench.round(talker)
    command(field.hub, "hub", "push", "truck")
    wait_for(lambda: slots(field.agent)["deployed"] == 2)
    assert field.packets_from_agent() == packets


def folder_bytes(home):
    return {path: path.read_bytes() for path in home.paths.folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("outsider", ["revoked", "never enrolled"])
def test_an_outsider_gets_no_answer_and_costs_no_disk(field, outsider):
    field = field()
    with_update(field)
    if outsider == "revoked":
        hub_enrol.revoke(field.hub, "truck")
    else:
        # It knows the hub's keys, and has a bundle for it, but the hub has never seen its own.
        field.agent.make_keys()
    open_link(field)
    field.hub.paths.ring()
    command(field.hub, "status")
    before = folder_bytes(field.hub)

    answers = field.radio.datagrams_down
    field.start(field.agent_daemon)
    wait_for(lambda: field.packets_from_agent() >= 2)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as stranger:
        for size in (0, 1, 30, 200, 1400, 60_000):
            stranger.sendto(os.urandom(size), field.hub_address)
        stranger.settimeout(QUIET_SECONDS)
        with pytest.raises(TimeoutError):
            stranger.recv(100)
    assert field.radio.datagrams_down == answers == 0
    assert folder_bytes(field.hub) == before
    field.hub_daemon.check()


def test_a_second_daemon_is_refused_and_the_first_stops_cleanly(field):
    field = field()
    assert "already running" in command(field.hub, "run", status=3)
    assert field.hub_daemon.stop() == 0
    assert not command(field.hub, "status", "--json")["daemon"]


def test_the_daemon_tells_systemd_that_it_is_ready_and_alive(bench, tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0edge-agent-test-{os.getpid()}")
        systemd.settimeout(120)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@edge-agent-test-{os.getpid()}")
        daemon = Process(bench.hub)
        daemon.start()
        try:
            said = [systemd.recv(100), systemd.recv(100)]
        finally:
            daemon.stop()
    assert said == [b"READY=1", b"WATCHDOG=1"]


def test_a_running_daemon_takes_up_new_keys(field, tmp_path):
    field = field()
    open_link(field)
    field.start(field.agent_daemon)
    command(field.hub, "hub", "revoke", "truck")
    command(
        field.agent, "init", "--name", "truck", "--out", tmp_path / "truck.request", "--new-keys"
    )
    renewed = field.bench.home("truck")
    field.bench.enrol(renewed)
    field.bench.add(renewed, *blobs(100))
    command(renewed, "train")
    wait_for(lambda: rows(field.hub, "updates"))
