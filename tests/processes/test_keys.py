"""Rotation and the attested hub, with real daemons, workers and commands."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

from edge_agent.demo.cast import Process
from edge_agent.demo.radio import LOOPBACK
from edge_agent.node import windows
from edge_agent.node.guest import KEY_BYTES, Guest
from edge_agent.node.messages import Update, decode
from edge_agent.steering import change_setting, set_paused
from scheduler.windows import Always, Radio
from store import schema
from tests.attestation.forge import SnpChip, Tsm
from tests.edge_agent.keys.test_attested import demand_of, everything_in, states
from tests.edge_agent.relay.steps import outcomes, queue
from tests.processes.field import command, listening
from tests.support import Bench, rows, train, wait_for


def start_agent(agent, address, cleanup):
    change_setting(agent, "link.listen", f"{LOOPBACK}:0")
    change_setting(agent, "link.hub", address)
    change_setting(agent, "deploy.automatic", "false")
    set_paused(agent, True)
    with agent.write() as tx:
        windows.add(tx, [(Always(), Radio(1_000_000))])
    daemon = Process(agent)
    cleanup.callback(daemon.stop)
    listening(daemon)


@contextmanager
def attested_daemon(hub, tsm):
    """Ends as a power cut would."""
    program = [sys.executable, "-m", "edge_agent", "--home", hub.paths.folder, "run"]
    with subprocess.Popen([*program, "--attested", "--tsm", tsm.root]) as daemon:
        try:
            reports = tsm.reports
            wait_for(lambda: tsm.reports > reports or daemon.poll() is not None)
            assert daemon.poll() is None
            with hub.read() as tx:
                address, key = f"{LOOPBACK}:{tx.fact('port')}", tx.fact("guest_key")
            yield address, key
        finally:
            daemon.kill()


def test_running_daemons_follow_each_others_rotations(tmp_path):
    bench = Bench(tmp_path, real_time=True)
    hub, agent = bench.hub, bench.agent()
    with ExitStack() as cleanup:
        daemon = Process(hub)
        cleanup.callback(daemon.stop)
        start_agent(agent, listening(daemon), cleanup)
        for version in (1, 2):
            for home in (hub, agent):
                command(home, "keys", "rotate")
            queue(agent)  # With the keys that this process read before.
            agent.paths.ring()
            wait_for(lambda n=version: len(rows(agent, "outbox", state="counted")) == n)
    assert states(hub) == ["counted"] * 2
    for home in (hub, agent):
        (peer,) = command(home, "keys", "show", "--json")["peers"]
        assert (peer["generation"], peer["has_followed"]) == (2, True)


def test_an_update_outlives_the_guest_and_never_touches_its_disk(tmp_path):
    chip = SnpChip()
    bench = Bench(tmp_path, real_time=True, attestation=demand_of(chip))
    hub, agent = bench.hub, bench.agent(records=200)
    bench.agent("absent")  # So that the round stays open.
    train(agent)
    with agent.read() as tx:
        plain = decode(Update, tx.blob(tx.get(schema.outbox, kind="update").body_id)).payload
    assert "no evidence yet" in command(agent, "outbox", "list")
    assert "--attested" in command(hub, "run", status=3)

    with ExitStack() as cleanup:
        tsm = cleanup.enter_context(Tsm(tmp_path / "tsm", chip))
        with attested_daemon(hub, tsm) as (address, first_key):
            start_agent(agent, address, cleanup)
            wait_for(lambda: outcomes(agent)[0][0] == "delivered")
            assert "evidence passes" in command(agent, "status")
            assert command(hub, "status", "--json")["attestation"]["ok"]
            seen = everything_in(hub.paths.folder)
        assert "only the running daemon" in command(hub, "hub", "aggregate", status=3)

        with attested_daemon(hub, tsm) as (address, second_key):
            # A new contact, since an idle one would notice the restart only minutes later.
            command(agent, "window", "add", "--always", "--rate", "2mbit")
            wait_for(lambda: states(hub) == ["buffered"])
            assert command(hub, "hub", "aggregate", "--json") == {"published": 1}
            wait_for(lambda: outcomes(agent) == [("counted", "it went into version 1")])
    assert command(hub, "hub", "status", "--json")["agents"][1]["updates_received"] == 1

    seen += everything_in(hub.paths.folder)
    assert plain not in seen
    pieces = {seen[at : at + KEY_BYTES] for at in range(len(seen) - KEY_BYTES)}
    # A secret key is random bytes, of which hardly any repeat.
    keys = {Guest(piece).key for piece in pieces if len(set(piece)) >= 24}
    assert hub.identity.public.exchange_key in keys
    assert first_key != second_key
    assert not keys & {first_key, second_key}


def test_a_node_that_demands_nothing_loads_no_attestation_code(bench):
    agent = bench.agent()
    queue(agent)
    for home in (bench.hub, agent):
        loaded = command(home, "status", PYTHONPROFILEIMPORTTIME="1")
        assert "edge_agent.node.demand" in loaded
        assert "edge_agent.attestation" not in loaded
    daemon = "import sys, edge_agent.daemon; sys.exit('edge_agent.attestation' in sys.modules)"
    subprocess.run([sys.executable, "-c", daemon], check=True)
