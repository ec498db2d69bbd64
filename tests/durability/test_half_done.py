"""What a cut between two steps of a command leaves, where few of the rig's points would fall."""

import shutil
from unittest.mock import patch

import pytest

from edge_agent.agent import data, deployment
from edge_agent.agent import enrol as agent_enrol
from edge_agent.demo.cast import Process
from edge_agent.errors import BadInput, Failure, Refused
from edge_agent.node import emcon
from edge_agent.node.home import Home
from edge_agent.steering import change_setting, set_paused
from scheduler.emcon import OPEN, SILENT
from store.errors import StoreError
from tests.edge_agent.relay.steps import send
from tests.processes.field import listening
from tests.support import Bench, blobs, settle, slots, wait_for

BROKEN = OSError(5, "Input/output error")


def test_keys_beside_a_draft_are_made_anew_and_keys_alone_never_are(bench):
    old, cut = bench.agent(), bench.home("cut")
    shutil.copytree(old.paths.folder, cut.paths.folder)
    cut.paths.database.rename(cut.paths.draft)
    agent_enrol.init(cut, "cut", bench.folder / "cut.request")
    assert cut.identity.public != old.identity.public
    assert not cut.paths.draft.exists()

    cut.close()
    cut.paths.database.unlink()
    with pytest.raises(Failure, match="no new one is made"):
        agent_enrol.init(cut, "cut", bench.folder / "cut.request")


@pytest.mark.parametrize("finisher", ["command", "daemon"])
def test_records_that_only_the_ledger_has_removed_are_erased(tmp_path, finisher):
    bench = Bench(tmp_path, holdout=blobs(50))
    agent = bench.agent(records=100)
    with patch("os.unlink", side_effect=BROKEN), pytest.raises(OSError, match="Input/output"):
        data.remove(agent, 1)
    if finisher == "command":
        assert data.remove(agent, 1) == 100
    else:
        set_paused(agent, True)
        change_setting(agent, "link.listen", "127.0.0.1:0")
        try:
            listening(daemon := Process(agent))
            wait_for(lambda: not any(agent.paths.records.iterdir()))
        finally:
            daemon.stop()
    assert not any(agent.paths.records.iterdir())
    with pytest.raises(BadInput, match="no block 1"):
        data.remove(agent, 1)
    data.finish_erasing(bench.hub)
    assert any(bench.hub.paths.records.iterdir())


def test_an_import_and_a_rollback_are_finished_by_repeating_them(bench, cli):
    agent = bench.agent()
    first = agent.paths.deployed.read_bytes()
    send(bench, agent, bench.hub)
    (stick,) = bench.folder.glob("stick-*")
    assert slots(bench.hub)["global"] == 0
    assert "newest version is 1" in cli(bench.hub, "courier", "import", stick)

    bench.carry(bench.hub, agent)
    settle(agent)
    with patch("os.replace", side_effect=BROKEN), pytest.raises(OSError, match="Input/output"):
        deployment.roll_back(agent)
    assert agent.paths.deployed.read_bytes() != first
    assert deployment.roll_back(agent) == 0
    assert agent.paths.deployed.read_bytes() == first
    with pytest.raises(Refused):
        deployment.roll_back(agent)


def test_silence_that_would_not_outlast_a_cut_is_not_reported_as_done(bench):
    book = Home(bench.hub.paths.folder).orders
    with patch("os.fsync", side_effect=BROKEN), pytest.raises(Failure, match="nor could silence"):
        emcon.set_standing(book, SILENT)
    # The fifth sync is of the folder, with the new permit in place.
    with patch("os.fsync", side_effect=[None] * 4 + [BROKEN, None]):
        with pytest.raises(Failure, match="now silent"):
            emcon.set_standing(book, OPEN)
        assert book.read().orders.level == SILENT


def test_another_s_commit_is_not_read_until_it_would_outlast_a_cut(bench):
    reader = Home(bench.hub.paths.folder)
    slots(reader)
    bench.agent()
    with patch("os.fsync", side_effect=BROKEN), pytest.raises(StoreError, match="Input/output"):
        slots(reader)
    assert slots(reader)["global"] == 0
