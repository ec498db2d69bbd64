"""A damaged database stops training and sending, and is never made anew."""

import sqlite3
import time
from contextlib import closing

import pytest

from edge_agent.node.home import Home
from edge_agent.steering import change_setting
from store.errors import DamagedError
from tests.support import blobs, recipe_of, rows, train, wait_for

STOPPED = "so training and sending have stopped"


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as raw, raw:
        return raw.execute(statement).fetchone()


def spoil_page(path, name):
    (page,) = execute(path, f"SELECT rootpage FROM sqlite_master WHERE name = '{name}'")
    overwrite(path, (page - 1) * 4096, b"\xff" * 4096)


HARMS = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:20_000]),
    "header": lambda path: overwrite(path, 0, bytes(100)),
    "ledger": lambda path: spoil_page(path, "blocks"),
    "hashes that no run reads": lambda path: spoil_page(path, "record_hashes"),
    "an index": lambda path: spoil_page(path, "ix_charges_run_id"),
    "a value": lambda path: execute(path, "UPDATE blocks SET renyi_spent = x'9f'"),
    "text": lambda path: execute(path, "UPDATE audit SET message = CAST(x'ff' AS TEXT)"),
    "revision": lambda path: execute(path, "DELETE FROM alembic_version"),
}


def test_any_damage_stops_every_spender_and_sender_and_the_file_is_left_alone(bench, cli, tmp_path):
    agent = bench.agent(records=100)
    train(agent)
    agent.close()
    path, model = agent.paths.database, agent.paths.deployed.read_bytes()
    whole = path.read_bytes()
    for name, harm in HARMS.items():
        harm(path)
        damaged = path.read_bytes()
        with closing(Home(agent.paths.folder)) as home, pytest.raises(DamagedError, match=STOPPED):
            train(home)
        for words in (
            ["courier", "export", tmp_path / "stick"],
            ["init", "--name", "truck", "--out", tmp_path / "again.request"],
            ["doctor"],
        ):
            assert STOPPED in cli(agent, *words, status=1), name
        assert "Nothing will be sent" in cli(agent, "emcon", "set", "silent")
        assert (path.read_bytes(), agent.paths.deployed.read_bytes()) == (damaged, model)
        assert not (tmp_path / "stick").exists()

        path.write_bytes(whole)
        cli(agent, "doctor")
        assert agent.database.fault() is None
        agent.close()


def test_a_database_that_is_removed_while_open_is_not_used_further(bench):
    bench.hub.paths.database.unlink()
    with pytest.raises(DamagedError, match="removed or replaced"):
        bench.agent()
    assert not bench.hub.paths.database.exists()


def test_a_daemon_stops_in_mid_transfer_and_will_not_start_again(field, cli, tmp_path):
    field = field(recipe_of("nn.Sequential(nn.Linear(8, 9000), nn.Linear(9000, 3))"), rate=9600)
    agent, daemon, log = field.agent, field.agent_daemon, tmp_path / "truck.log"
    field.bench.add(agent, *blobs(100))
    train(agent)
    change_setting(agent, "emcon.command", f"echo $EDGE_AGENT_EMCON > {tmp_path}/radio")
    cli(agent, "window", "add", "--always", "--rate", "9.6kbit")
    field.start(daemon)
    wait_for(lambda: field.packets_from_agent() > 1)

    spoil_page(agent.paths.database, "record_hashes")
    assert STOPPED in cli(agent, "doctor", status=1)
    wait_for(lambda: STOPPED in log.read_text())
    packets = field.packets_from_agent()
    status = cli(agent, "status", "--json")
    assert (status["daemon"], status["why_not"]) == (True, "the database is damaged")
    assert STOPPED in status["warnings"][0]
    time.sleep(2.5)
    assert field.packets_from_agent() == packets
    assert rows(field.hub, "updates") == []
    assert daemon.stop() == 0

    # With no mark it must find the damage itself, and the radio must still hear of its level.
    for path in (agent.paths.folder / "node.db.damaged", agent.paths.hooks / "emcon", log):
        path.unlink()
    (tmp_path / "radio").unlink()
    daemon.start()
    wait_for(lambda: STOPPED in log.read_text())
    assert daemon.stop(0) == 1
    assert (tmp_path / "radio").read_text() == "open\n"
    assert field.packets_from_agent() == packets
