"""Run by test_full_disk.py, which mounts a small tmpfs at $SMALL_DISK in a namespace of its own."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from edge_agent.agent import deployment
from edge_agent.errors import Refused
from edge_agent.faults import as_failure
from edge_agent.node import courier, disk
from edge_agent.node.home import Home
from edge_agent.roles import role_of
from edge_agent.steering import set_paused
from edge_agent.worker.runs import to_the_end
from tests.processes.field import Field
from tests.support import (
    Bench,
    blobs,
    recipe_of,
    rows,
    settle,
    slots,
    start_training,
    train,
    wait_for,
    weights,
)

DISK = Path(os.environ["SMALL_DISK"])
PAGE = 4096


@pytest.fixture(autouse=True)
def empty_disk():
    yield
    for path in DISK.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def leave(free):
    filler = DISK / "filler"
    with filler.open("ab") as file:
        size = filler.stat().st_size + shutil.disk_usage(DISK).free - free
        file.truncate(size)
        os.posix_fallocate(file.fileno(), 0, size)
    assert shutil.disk_usage(DISK).free == free


def make_room():
    (DISK / "filler").unlink()


def moved_here(home):
    """The same home, on the small disk and with its journal there too."""
    home.close()
    folder = home.paths.folder
    folder.symlink_to(shutil.move(folder, DISK))
    return Home(folder, home.clock)


def with_ever_more_room(action):
    """Each write that needs a new page fails in its turn, until the action gets through."""
    faults = []
    for free in range(0, 1000 * PAGE, PAGE):
        leave(free)
        try:
            action()
            break
        except Exception as error:
            faults.append(str(as_failure(error)))
    make_room()
    assert 0 < len(faults) < 1000
    assert all("disk is full" in each or "No space left" in each for each in faults), faults


def test_a_round_loses_and_repeats_nothing_wherever_the_disk_fills(tmp_path, monkeypatch):
    recipe = recipe_of("nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 3))")
    bench = Bench(tmp_path, recipe, training={"steps": 1})
    agent = moved_here(bench.agent(records=100))
    bench.hub = hub = moved_here(bench.hub)

    def carry(sender, recipient):
        stick = tmp_path / f"from-{sender.paths.folder.name}"
        with_ever_more_room(lambda: courier.export(sender, role_of(sender), stick))
        with_ever_more_room(lambda: courier.take_in(recipient, role_of(recipient), stick))

    monkeypatch.setattr(disk, "shortage", lambda *_: None)  # as when it fills between two looks
    with_ever_more_room(lambda: train(agent))
    carry(agent, hub)
    with_ever_more_room(bench.aggregate)
    carry(hub, agent)
    with_ever_more_room(lambda: settle(agent))

    assert len(rows(agent, "charges")) == 1
    for home, table in ((agent, "outbox"), (hub, "updates")):
        assert [row.state for row in rows(home, table)] == ["counted"]
        home.database.check()
    assert slots(agent)["deployed"] == slots(hub)["global"] == 1
    assert (weights(agent, "deployed") == weights(hub)).all()
    with agent.read() as tx:
        assert deployment.file_is_intact(agent, tx)
    assert not list(DISK.rglob("*.partial"))


def test_a_run_stops_at_its_step_when_room_runs_short_and_goes_on_from_there(bench):
    agent = moved_here(bench.agent(records=100))
    leave(250 * PAGE)
    with pytest.raises(Refused, match="paused until the disk has 16"):
        train(agent)
    assert rows(agent, "charges") == []
    make_room()

    (kept := agent.paths.records / "block.key.features").write_bytes(bytes(disk.RESERVE_BYTES))
    run = start_training(agent, planned=True)
    for _ in range(3):
        next(run)
    assert not kept.exists()
    leave(250 * PAGE)
    bench.clock.advance(2)
    assert to_the_end(run) is None
    assert [(run.state, run.steps_done) for run in rows(agent, "runs")] == [("running", 3)]
    make_room()
    assert train(agent)["updates_waiting"] == len(rows(agent, "charges")) == 1


def test_a_daemon_pauses_training_first_obeys_silence_and_resumes_by_itself(tmp_path, cli):
    with ExitStack() as cleanup:
        field = Field(tmp_path, cleanup, aggregation={"buffer": 2}, training={"min_interval": "0s"})
        field.bench.agent("absent")
        field.bench.add(field.agent, *blobs(100))
        train(field.agent)
        field.bench.add(field.agent, *blobs(100, seed=1))
        set_paused(field.agent, False)
        cli(field.agent, "window", "add", "--always", "--rate", "64kbit")
        agent, daemon, log = moved_here(field.agent), field.agent_daemon, tmp_path / "truck.log"

        leave(0)
        assert "Nothing will be sent" in cli(agent, "emcon", "set", "silent")
        field.start(daemon)
        assert "now silent" in cli(agent, "emcon", "set", "open", status=1)
        assert cli(agent, "status", "--json")["emcon"] == "silent"
        assert "disk is full" in cli(agent, "pause", status=1)

        leave(250 * PAGE)
        wait_for(lambda: "nearly full" in log.read_text())
        assert field.packets_from_agent() == 0
        cli(agent, "emcon", "set", "open")
        wait_for(lambda: rows(agent, "outbox", kind="update", state="delivered"))
        assert "paused until the disk" in cli(agent, "status", "--json")["training"]["state"]
        assert "Make room" in cli(agent, "status")
        assert len(rows(agent, "runs")) == 1

        make_room()
        wait_for(lambda: len(rows(field.hub, "updates")) == 2)
        leave(0)
        assert "Nothing will be sent" in cli(agent, "emcon", "set", "silent")
        assert daemon.stop() == 0
        assert "Traceback" not in log.read_text()
