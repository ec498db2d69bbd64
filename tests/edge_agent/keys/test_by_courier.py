import itertools
import shutil

import pytest

from edge_agent.agent import enrol as agent_enrol
from edge_agent.errors import BadInput
from edge_agent.hub import enrol as hub_enrol
from edge_agent.hub import publishing
from edge_agent.node import courier, keys, mail, versions
from edge_agent.node.messages import Model
from edge_agent.roles import role_of
from edge_agent.steering import change_setting, steer_bundle
from edge_agent.worker import recipes
from store import models, schema
from store.outbox import State
from tests.edge_agent.relay.steps import outcomes, pass_down, pass_up, queue, send
from tests.support import rows, slots, weights
from transport.rotation import openers


def copy_of(bench, home, name="copy"):
    shutil.copytree(home.paths.folder, bench.folder / name)
    return bench.home(name)


def knows(home, other):
    (peer,) = rows(home, "peers", node_id=other.identity.public.node_id)
    return mail.identity_of(peer) == other.identity.public


@pytest.mark.parametrize(("at_hub", "at_agent"), list(itertools.product([0, 1, 3], repeat=2))[1:])
def test_what_was_queued_counts_once_after_both_rotate_apart(bench, at_hub, at_agent):
    hub, agent = bench.hub, bench.agent()
    send(bench, agent, hub)  # Its receipt is not back, so it is sent again under new keys.
    queue(agent)
    for home in [hub] * at_hub + [agent] * at_agent:
        keys.rotate(home)
    assert not bench.carry(agent, hub).faults
    assert bench.aggregate() == 1
    assert not bench.carry(hub, agent).faults
    assert not bench.carry(agent, hub).faults
    assert outcomes(agent) == [("counted", "it went into version 1")] * 2
    assert [update.state for update in rows(hub, "updates")] == ["counted"] * 2
    assert knows(hub, agent)
    assert knows(agent, hub)
    assert weights(agent).tobytes() == weights(hub).tobytes()
    assert not [row for row in rows(agent, "outbox") if row.body_id or row.blob_id]


def test_a_version_and_a_policy_queued_before_a_rotation_arrive(bench):
    hub, agent = bench.hub, bench.agent()
    send(bench, agent, hub)
    bench.aggregate()
    change_setting(hub, "training.steps", "7")
    courier.export(hub, role_of(hub), bench.folder / "lost")
    keys.rotate(hub)
    assert not bench.carry(hub, agent).faults
    assert slots(agent)["global"] == 1
    with agent.read() as tx:
        assert agent.settings(tx).training.steps == 7


def test_a_version_sent_again_under_new_keys_is_no_fork(bench):
    hub, agent = bench.hub, bench.agent()
    send(bench, agent, hub)
    bench.aggregate()
    bench.carry(hub, agent)
    keys.rotate(hub)
    assert bench.carry(hub, agent).kinds["model"] == 1
    assert not rows(agent, "audit", event="fork") + rows(agent, "outbox", kind="report")


def test_a_held_bundle_stays_held_and_leaves_when_released(bench):
    hub, agent = bench.hub, bench.agent()
    queue(agent)
    steer_bundle(agent, 1, State.HELD)
    keys.rotate(agent)
    assert "update" not in bench.carry(agent, hub).kinds
    steer_bundle(agent, 1, State.WAITING)
    assert bench.carry(agent, hub).kinds["update"] == 1


def test_a_copied_key_is_refused_once_its_successor_is_known(bench):
    hub, agent = bench.hub, bench.agent()
    thief = copy_of(bench, agent)
    keys.rotate(agent)
    bench.carry(agent, hub)
    queue(thief)
    assert bench.carry(thief, hub).faults
    keys.rotate(thief)
    assert "copied" in bench.carry(thief, hub).faults[0]
    assert not rows(hub, "updates")
    assert knows(hub, agent)
    agent_enrol.init(thief, "truck", bench.folder / "thief.request")
    with pytest.raises(BadInput, match="hub revoke truck"):
        hub_enrol.enrol(hub, [bench.folder / "thief.request"], bench.folder)


def test_a_waiting_update_is_not_left_sealed_to_a_retired_key(bench):
    hub, agent = bench.hub, bench.agent()
    queue(agent)
    thief = copy_of(bench, hub)
    keys.rotate(hub)
    bench.carry(hub, agent)
    assert bench.carry(agent, thief).faults
    assert not rows(thief, "updates")


def test_a_receipt_for_a_bundle_refused_for_its_retired_key_settles_nothing(bench):
    agent = bench.agent()
    queue(agent)
    keys.rotate(agent)
    (row,), role = rows(agent, "outbox"), role_of(agent)
    with agent.write() as tx:
        mail.acknowledge(agent, tx, role, row.peer_id, row.bundle_id)
    assert outcomes(agent) == [("waiting", "")]


def test_a_key_is_erased_only_after_every_peer_has_left_it(bench):
    hub, near, far = bench.hub, bench.agent("near"), bench.agent("far")
    first = hub.identity
    keys.rotate(hub)
    assert first.signing_seed not in hub.paths.identity.read_bytes()

    def kept_after(seconds):
        for step in (0, seconds):
            bench.clock.advance(step)
            courier.export(hub, role_of(hub), bench.folder / "spare")
        return first.exchange_seed in hub.paths.identity.read_bytes()

    bench.carry(hub, near)
    send(bench, near, hub)
    assert kept_after(10 * keys.KEPT_AFTER_USE)
    send(bench, far, hub)
    assert len(rows(hub, "updates")) == 2
    hub_enrol.revoke(hub, "far")
    assert kept_after(keys.KEPT_AFTER_USE - 1)
    assert not kept_after(1)
    assert list(openers(bench.home("hub").identity)) == [1]


def test_enrolment_works_around_rotations_and_an_old_grant_undoes_none(bench):
    hub, agent = bench.hub, bench.home("truck")
    keys.rotate(hub)
    agent_enrol.init(agent, "truck", bench.folder / "truck.request")
    keys.rotate(agent)
    bench.enrol(agent)
    keys.rotate(hub)
    bench.carry(hub, agent)
    recipes.join(agent, bench.folder / "truck.grant", bench.recipe)
    assert knows(agent, hub)
    agent_enrol.init(agent, "truck", bench.folder / "truck.request")
    bench.enrol(agent)
    assert knows(hub, agent)
    send(bench, agent, hub)
    assert bench.aggregate() == 1


def test_a_new_grant_takes_an_agent_back_from_a_thief_who_rotated_first(bench):
    hub, agent = bench.hub, bench.agent()
    thief = copy_of(bench, hub)
    keys.rotate(thief)
    bench.carry(thief, agent)
    keys.rotate(hub)
    assert bench.carry(hub, agent).faults
    bench.enrol(agent)
    send(bench, agent, hub)
    assert bench.aggregate() == 1
    assert bench.carry(thief, agent).faults


def test_every_tier_rotates_and_models_and_charters_still_verify(bench):
    top, relay = bench.hub, bench.relay()
    agent, absent = bench.agent(hub=relay), bench.agent("absent", hub=relay)
    for version in (1, 2, 3):
        send(bench, agent, relay)
        keys.rotate(relay)
        pass_up(bench, relay)
        assert bench.aggregate() == version
        for home in (top, agent):
            keys.rotate(home)
        pass_down(bench, relay, agent)
        assert slots(agent)["global"] == version
        bench.carry(agent, relay)
        bench.carry(relay, top)
    with top.write() as tx:
        publishing.republish(top, tx, 0, "rolled back")
    late = bench.agent("late", hub=relay)
    pass_down(bench, relay, agent, absent, late)
    for home in (agent, absent, late):
        assert slots(home)["global"] == 4
        assert weights(home).tobytes() == weights(top).tobytes()
    assert [state for state, _ in outcomes(agent)] == ["counted"] * 3


def test_a_relay_cannot_pass_on_a_model_signed_by_the_tops_retired_key(bench):
    top, relay = bench.hub, bench.relay()
    agent, retired = bench.agent(hub=relay), top.identity
    keys.rotate(top)
    with top.write() as tx:
        publishing.republish(top, tx, 0, "again")
    pass_down(bench, relay, agent)
    for signer, held in ((retired, 1), (top.identity, 2)):
        with relay.write() as tx:
            point = versions.load(tx, models.newest(tx))
            signature = versions.sign(signer, 2, point, b"").signature
            model = Model(2, b"", signature, None, point.snapshot(), [])
            peer = tx.get(schema.peers, name="truck")
            mail.queue(relay, tx, peer, model, {"version": 2, "updates": []})
            tx.update(schema.outbox, {"kind": "model"}, begun=True)
        bench.carry(relay, agent)
        assert slots(agent)["global"] == held


def test_the_commands_show_who_has_followed(bench, cli):
    hub, agent = bench.hub, bench.agent()
    before = cli(hub, "keys", "show", "--json")
    assert "fingerprint is now" in cli(hub, "keys", "rotate")
    after = cli(hub, "keys", "show", "--json")
    assert (after["node_id"], after["generation"]) == (before["node_id"], 1)
    assert after["retired"] == [
        {"generation": 0, "fingerprint": before["fingerprint"], "kept": True}
    ]
    assert "not yet" in cli(hub, "keys", "show")
    assert "1 key change" in cli(hub, "courier", "export", bench.folder / "stick")
    assert "1 key change" in cli(agent, "courier", "import", bench.folder / "stick")
    assert after["fingerprint"] in cli(agent, "keys", "show")
    hub.reload_keys()
    send(bench, agent, hub)
    assert cli(hub, "keys", "show", "--json")["peers"][0]["has_followed"]
