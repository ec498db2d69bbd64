import numpy as np
import pytest
import safetensors.numpy

from edge_agent.agent import deployment
from edge_agent.codec.lattice import Point, delta
from edge_agent.errors import Refused
from edge_agent.hub.publishing import Optimiser, publish
from edge_agent.node import mail, versions
from edge_agent.node.messages import Model
from edge_agent.steering import change_setting
from edge_agent.worker import recipes, trial
from store import models
from tests.support import rows, settle, slots, weights

GOOD = np.concatenate([np.eye(3, 8).ravel(), np.zeros(3)]).astype("f4")


def leaning(bias):
    """The good model, with a taste for the first class."""
    return GOOD + np.eye(27, dtype="f4")[24] * bias


@pytest.fixture
def agent(bench):
    return bench.agent(records=500)


@pytest.fixture
def offer(bench, agent):
    def offer(values):
        with bench.hub.write() as tx:
            old = versions.load(tx, models.newest(tx))
            point = Point.nearest(old.layout, old.steps, values)
            publish(bench.hub, tx, point, Optimiser.at_rest(values), 1, "")
        bench.carry(bench.hub, agent)
        settle(agent)
        return slots(agent)["deployed"]

    return offer


def deploy(agent, force=False):
    return trial.try_newest(agent, lambda: recipes.learner_of(agent), ordered=True, force=force)


def file_weights(agent):
    state = safetensors.numpy.load_file(agent.paths.deployed)
    return np.concatenate([state["weight"].ravel(), state["bias"]])


def test_a_good_model_is_deployed_bit_for_bit_and_announced(bench, agent, offer, tmp_path):
    change_setting(
        agent, "deploy.command", f'cp "$EDGE_AGENT_MODEL" {tmp_path}/v$EDGE_AGENT_VERSION'
    )
    assert offer(GOOD) == 1
    assert file_weights(agent).tobytes() == weights(bench.hub).tobytes()
    assert offer(GOOD) == 2
    assert (tmp_path / "v2").read_bytes() == agent.paths.deployed.read_bytes()


def test_bad_models_are_not_deployed_but_are_still_trained_from(agent, offer):
    assert [offer(values) for values in (GOOD, -GOOD, -GOOD, -GOOD)] == [1, 1, 1, 1]
    assert slots(agent)["global"] == 4
    with pytest.raises(Refused, match="--force"):
        deploy(agent)
    assert offer(GOOD) == 5


def test_three_forced_bad_models_cannot_push_out_the_last_good_one(agent, offer):
    offer(GOOD)
    good = file_weights(agent)
    for _ in range(3):
        offer(-GOOD)
        deploy(agent, force=True)
    assert deployment.roll_back(agent) == 1
    assert np.array_equal(file_weights(agent), good)


def test_a_slow_decline_cannot_push_out_the_last_good_one(agent, offer):
    offer(GOOD)
    deployed = [offer(leaning(bias)) for bias in np.arange(1.0, 3.2, 0.15)]
    assert deployed[-1] == deployed[-5] > 1
    assert slots(agent)["last-good"] <= 2


def test_a_decline_too_slow_to_tell_from_chance_cannot_push_it_out_either(agent, offer):
    offer(leaning(1.0))
    assert [offer(leaning(1.0 + 0.01 * step)) for step in range(1, 16)][-1] > 10
    notes = {row.number: row.note for row in rows(agent, "versions")}
    first, kept = (float(notes[n].split()[1]) for n in (1, slots(agent)["last-good"]))
    assert kept >= first > float(notes[16].split()[1])


def test_a_rollback_holds_until_it_is_lifted(agent, offer):
    with pytest.raises(Refused):
        deployment.roll_back(agent)
    offer(GOOD)
    offer(2 * GOOD)
    assert deployment.roll_back(agent) == 1
    assert offer(3 * GOOD) == 1
    assert deploy(agent) == 3
    assert offer(GOOD) == 4


def test_deployment_can_be_manual(agent, offer):
    change_setting(agent, "deploy.automatic", "false")
    assert offer(GOOD) == 0
    assert deploy(agent) == 1
    assert offer(2 * GOOD) == 1


def test_a_damaged_file_is_written_again(agent):
    whole = agent.paths.deployed.read_bytes()
    agent.paths.deployed.write_bytes(whole[:-4])
    deployment.publish(agent)
    assert agent.paths.deployed.read_bytes() == whole


def test_a_model_that_the_hub_did_not_sign_is_not_taken_and_a_snapshot_follows(bench, agent, offer):
    with bench.hub.write() as tx:
        old = versions.load(tx, models.newest(tx))
        good, other = (Point.nearest(old.layout, old.steps, values) for values in (GOOD, -GOOD))
        publish(bench.hub, tx, good, Optimiser.at_rest(GOOD), 1, "")
        signed = models.newest(tx)
        model = Model(
            1, signed.parent, signed.signature, 0, delta([old.integers], [other.integers]), []
        )
        peer = mail.member(tx, agent.identity.public.node_id)
        mail.queue(bench.hub, tx, peer, model, {"version": 1, "updates": []}, base_version=0)
    bench.carry(bench.hub, agent)
    assert slots(agent)["global"] == 0
    bench.carry(agent, bench.hub)
    bench.carry(bench.hub, agent)
    assert weights(agent).tobytes() == good.weights().tobytes()
    assert rows(bench.hub, "outbox", kind="model")[-1].base_version is None
