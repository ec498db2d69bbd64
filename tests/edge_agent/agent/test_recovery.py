"""After a restore, new keys, damage or a wrong clock: no budget comes back, and nothing stalls."""

import math
import shutil

import pytest

from edge_agent.agent import data, deployment
from edge_agent.agent import enrol as agent_enrol
from edge_agent.errors import BadInput, Failure, Refused
from edge_agent.hub import enrol as hub_enrol
from edge_agent.steering import change_setting
from edge_agent.tiers import Tier
from edge_agent.worker import due, recipes
from edge_agent.worker.runs import to_the_end
from scheduler.units import DAY
from store import schema
from store.database import Database
from tests.support import blobs, plan, rows, slots, start_training, train


@pytest.fixture
def agent(bench):
    return bench.agent(records=100)


def restore(home, copy):
    home.close()
    shutil.copytree(copy, home.paths.folder, dirs_exist_ok=True)


def test_enrolling_a_restored_home_again_retires_its_blocks(bench, agent, tmp_path):
    shutil.copytree(agent.paths.folder, tmp_path / "copy")
    bench.round(agent)
    restore(agent, tmp_path / "copy")
    bench.enrol(agent)
    with pytest.raises((Refused, BadInput)):
        train(agent)
    bench.add(agent, *blobs(100, seed=40))
    assert bench.round(agent) == 2


def test_only_a_new_grant_lifts_the_hub_s_stop(bench, agent, tmp_path):
    shutil.copytree(agent.paths.folder, tmp_path / "copy")
    bench.round(agent)
    restore(agent, tmp_path / "copy")
    assert bench.round(agent) is None
    with pytest.raises(BadInput, match="older than"):
        recipes.join(agent, tmp_path / "truck.grant", bench.recipe)
    bench.enrol(agent)
    bench.add(agent, *blobs(100, seed=40))
    assert bench.round(agent) == 2


def test_an_agent_with_new_keys_does_not_wait_for_an_outcome_that_cannot_come(
    bench, agent, tmp_path
):
    train(agent)
    bench.carry(agent, bench.hub)
    bench.carry(bench.hub, agent)
    hub_enrol.revoke(bench.hub, "truck")
    agent_enrol.init(agent, "truck", tmp_path / "truck.request", new_keys=True)
    bench.enrol(agent)
    assert plan(agent) < math.inf
    assert bench.round(agent) == 1


def test_an_update_that_a_restored_hub_forgot_is_made_again_after_a_week(bench, agent, tmp_path):
    shutil.copytree(bench.hub.paths.folder, tmp_path / "copy")
    train(agent)
    bench.carry(agent, bench.hub)
    bench.carry(bench.hub, agent)
    restore(bench.hub, tmp_path / "copy")
    waits = []
    for _ in range(2):
        bench.clock.advance(4 * DAY)
        bench.carry(agent, bench.hub)
        waits.append(plan(agent))
    assert waits == [math.inf, 0]


def test_records_whose_run_was_abandoned_are_due_again(bench, agent):
    next(start_training(agent))
    data.remove(agent, 1)
    with pytest.raises(Refused, match="abandoned"):
        train(agent)
    bench.add(agent, *blobs(100))
    assert plan(agent) < math.inf


def test_raising_a_tier_stops_the_run_and_holds_the_updates_that_used_the_records(bench, agent):
    train(agent)
    steps = start_training(agent)
    next(steps)
    x, y = blobs(100)
    assert bench.add(agent, x[:5], y[:5], Tier.TOP_SECRET)["held_updates"] == [1]
    with pytest.raises(Refused, match="abandoned"):
        to_the_end(steps)
    assert not bench.carry(agent, bench.hub).kinds


def test_an_unused_block_trains_under_a_ceiling_lowered_later(agent):
    change_setting(agent, "privacy.ceilings.unclassified", "1")
    change_setting(agent, "privacy.runs_per_record", "1")
    assert 0.95 < train(agent)["epsilon_spent"] <= 1


@pytest.mark.parametrize("error", [300 * DAY, -1.79e9])
def test_one_run_under_a_wrong_clock_does_not_stall_short_boots(bench, agent, error):
    bench.clock.wall += error
    bench.round(agent)
    bench.clock.reboot(off_for=-max(0, error))
    assert plan(agent) == 0


def test_a_damaged_last_good_model_is_never_deployed_and_blocks_nothing(bench, agent):
    change_setting(agent, "deploy.tolerance", "1")
    bench.round(agent)
    with agent.write() as tx:
        tx.update(schema.blobs, {"id": tx.get(schema.versions, number=0).weights_id}, data=b"rot")
    with pytest.raises(Failure, match="damaged"):
        deployment.roll_back(agent)
    assert slots(agent)["deployed"] == 1
    assert bench.round(agent) == slots(agent)["deployed"] == 2


def test_an_update_trained_on_a_version_that_was_rolled_back_expires(bench, agent):
    bench.round(agent)
    train(agent)
    due.roll_back(bench.hub, None, 0)
    bench.carry(agent, bench.hub)
    assert bench.aggregate() is None
    assert "rolled back" in rows(bench.hub, "updates")[-1].reason


def test_two_names_for_one_home_are_refused(bench, agent, tmp_path):
    agent_enrol.init(agent, "other", tmp_path / "other.request")
    with pytest.raises(BadInput, match="same keys"):
        hub_enrol.enrol(bench.hub, sorted(tmp_path.glob("*.request")), tmp_path)


def test_an_init_that_failed_can_be_tried_again(bench, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Database, "_migrate", full)
        with pytest.raises(OSError, match="space"):
            bench.agent()
    assert slots(bench.agent())["deployed"] == 0
