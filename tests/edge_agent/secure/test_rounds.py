"""Secure rounds between real homes, by courier."""

import math

import numpy as np
import pytest

from edge_agent import steering
from edge_agent.agent import enrol as agent_enrol
from edge_agent.codec import uplink
from edge_agent.errors import BadInput, Refused
from edge_agent.hub import enrol as hub_enrol
from edge_agent.hub.attested import Attester, Image
from edge_agent.node import courier, enrolment, keys, mail, messages, sealing, versions, windows
from edge_agent.node.messages import Invitation, Masking, Policy, Roll, Update
from edge_agent.roles import role_of
from edge_agent.secure import cohorts, protocol
from edge_agent.views import fleet, outbox, status
from edge_agent.views.outlook import Outlook
from edge_agent.worker import due, recipes
from scheduler.units import DAY, HOUR
from scheduler.windows import Radio, Repeating
from store import models, schema
from store.outbox import State
from tests.attestation.forge import SnpChip, Tsm
from tests.support import Bench, accuracy, blobs, plan, rows, settle, slots, train, weights
from transport.identity import Identity

# By then, the upload of anyone who was invited by courier is overdue.
CLOSED = 30 * HOUR


class Fleet(Bench):
    def __init__(
        self, folder, size=4, holdout=None, attestation=(), real_time=False, **aggregation
    ):
        settings = {"aggregation": {"secure": True} | aggregation, "attestation": dict(attestation)}
        super().__init__(folder, holdout=holdout, real_time=real_time, **settings)
        self.agents = [self.agent(f"truck-{n}", records=300 + 30 * n) for n in range(size)]

    def contact(self, *agents):
        for agent in agents:
            assert not self.carry(self.hub, agent).faults
            assert not self.carry(agent, self.hub).faults

    def open(self):
        for agent in self.agents:
            train(agent)
        self.contact(*self.agents)
        self.step()

    def step(self, seconds=0.0):
        self.clock.advance(seconds)
        return self.aggregate(forced=False)

    def whole_round(self):
        self.open()
        for _ in range(3):
            self.contact(*self.agents)
            self.step()
        return slots(self.hub)["global"]

    def cohort(self, number=1):
        with self.hub.read() as tx:
            return cohorts.Cohort.of(tx, tx.get(schema.cohorts, id=number))

    def tell(self, agent, message):
        """What a hub with other code might send."""
        with self.hub.write() as tx:
            peer = tx.get(schema.peers, node_id=agent.identity.public.node_id)
            data = mail.seal(self.hub, peer, message)
        role = role_of(agent)
        with agent.write() as tx:
            hub = tx.get(schema.peers, node_id=tx.fact("hub_id"))
            mail.take_in(agent, tx, role, hub, data, "link")

    def leaving(self, agent):
        """Every message that the hub could read of what the agent would send now."""
        role = role_of(agent)
        with agent.write() as tx:
            hub = tx.get(schema.peers, node_id=tx.fact("hub_id"))
            sent = [tx.blob(row.blob_id) for row in mail.ready(agent, tx, role, hub)]
        opened = (sealing.open_with_any(self.hub.identity, agent.identity.public, d) for d in sent)
        return [messages.decode_kind(kind, body) for _, kind, body in opened]


def look(home, view, *arguments):
    with home.read() as tx:
        return view(Outlook.of(home, tx), *arguments)


def update_rows(home):
    return rows(home, "outbox", kind="update")


def under_the_masks(agent):
    row = update_rows(agent)[-1]
    with agent.read() as tx:
        sent = messages.decode(Update, tx.blob(row.plain_id))
    return uplink.restore(sent.step, sent.payload, 27), sent.records


def held_tensors(home):
    flat = weights(home)
    return {"weight": flat[:24].reshape(3, 8), "bias": flat[24:]}


def test_rounds_improve_the_model_and_each_update_counts_once(tmp_path):
    bench = Fleet(tmp_path)
    assert [bench.whole_round() for _ in range(2)] == [1, 2]
    for agent in bench.agents:
        assert accuracy(held_tensors(agent)) > 0.95
        assert [(row.state, row.plain_id) for row in update_rows(agent)] == [("counted", None)] * 2
    assert [update.counted_in for update in rows(bench.hub, "updates")] == [1] * 4 + [2] * 4


def test_the_hub_gets_the_uploaders_mean_by_records_when_two_of_seven_drop_out(tmp_path):
    bench = Fleet(tmp_path, 7, momentum=0.0, look_ahead=0.0)
    bench.open()
    bench.contact(*bench.agents[:5])
    assert bench.step(CLOSED - HOUR) is None
    assert bench.cohort().row.phase == "collecting"
    bench.step(HOUR)
    changes, records = zip(*map(under_the_masks, bench.agents[:5]), strict=True)
    bench.contact(*bench.agents[2:])
    before = weights(bench.hub)
    assert bench.step() == 1
    with bench.hub.read() as tx:
        newest = models.newest(tx)
        master = np.frombuffer(tx.blob(newest.optimiser_id), "<f4")[:27]
        step = max(versions.load(tx, newest).steps)
    expected = newest.cycle * np.average(changes, 0, records)
    assert np.abs(expected).max() > 10 * step
    assert master - before == pytest.approx(expected, abs=step)


def test_the_second_contact_carries_the_next_rounds_upload(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    assert math.isinf(plan(bench.agents[0]))
    bench.contact(*bench.agents, *bench.agents)
    bench.step(6 * HOUR)
    for agent in bench.agents:
        assert plan(agent) <= 0
        train(agent, planned=True)
    bench.contact(*bench.agents)
    assert (len(bench.cohort(1).answers), len(bench.cohort(2).uploads)) == (4, 4)


def test_an_update_never_leaves_unmasked_whatever_the_hub_says(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    agent, descriptor = bench.agents[0], bench.cohort().descriptor
    with bench.hub.read() as tx:
        plain = bench.hub.settings(tx).for_fleet() | {"aggregation": {"secure": False}}
    with pytest.raises(BadInput, match="the fleet's settings, and nothing else"):
        bench.tell(agent, Policy(2**40, plain))
    bench.tell(agent, Invitation(descriptor._replace(roster=descriptor.roster[:1]), DAY))
    (waiting,) = (row for row in look(agent, outbox.waiting) if row["kind"] == "update")
    assert "refused round 1, because its roster has 1 members" in waiting["reason"]
    for state in (State.HELD, State.WAITING):
        steering.steer_bundle(agent, waiting["id"], state)
    keys.rotate(agent)
    assert not any(isinstance(each, Update) for each in bench.leaving(agent))


def test_a_grant_cannot_take_secrecy_back(tmp_path):
    bench = Fleet(tmp_path, 1)
    (agent,) = bench.agents
    authority, grant = enrolment.read_grant(tmp_path / "truck-0.grant", agent.identity)
    plain, stranger = grant._replace(secrecy=None), Identity.generate()
    chartered = plain._replace(
        charter=enrolment.make_charter(stranger, grant.policy),
        manifest=versions.sign(stranger, 0, first_point(bench.hub), b""),
    )
    for forged in ((authority, plain), (stranger.public, grant), (stranger.public, chartered)):
        with pytest.raises(Refused, match="secure mode or enrolment key"):
            agent_enrol.join(agent, *forged, None, None)


def first_point(hub):
    with hub.read() as tx:
        return versions.load(tx, models.newest(tx))


def test_an_agent_leaves_a_secure_fleet_for_a_plain_one_only_on_purpose(tmp_path):
    bench, other = Fleet(tmp_path, 1), Bench(tmp_path / "other")
    (agent,) = bench.agents
    train(agent)
    request = other.folder / "truck-0.request"
    agent_enrol.init(agent, "truck-0", request)
    with pytest.raises(Refused, match="init --new-keys"):
        other.enrol(agent)
    hub_enrol.revoke(other.hub, "truck-0")
    agent_enrol.init(agent, "truck-0", request, new_keys=True)
    other.enrol(agent)
    train(agent)
    other.carry(agent, other.hub)
    assert [row.state for row in update_rows(agent)] == ["dropped", "waiting"]
    assert other.aggregate() == 1


def test_updates_made_under_other_settings_are_not_masked_together(tmp_path):
    bench = Fleet(tmp_path)
    with bench.hub.read() as tx:
        policy = bench.hub.settings(tx).for_fleet()
    policy["training"]["learning_rate"] = 1e-9
    for agent in bench.agents[1:]:
        bench.tell(agent, Policy(2**40, policy))
    bench.open()
    bench.contact(*bench.agents)
    assert [update_rows(agent)[0].sequence for agent in bench.agents] == [1, None, None, None]


def test_a_change_of_settings_costs_one_run_and_then_rounds_go_on(tmp_path):
    bench = Fleet(tmp_path)
    for agent in bench.agents:
        train(agent)
    steering.change_setting(bench.hub, "training.steps", "6")
    for _ in range(2):
        bench.contact(*bench.agents)
        bench.step()
    assert "settings have changed" in update_rows(bench.agents[0])[0].reason
    assert bench.whole_round() == 1


def test_an_upload_of_the_wrong_size_takes_no_seat(tmp_path, monkeypatch):
    bench = Fleet(tmp_path)
    bench.open()
    with monkeypatch.context() as patch:
        patch.setattr(protocol.ring, "pack", lambda values, bits: b"short")
        bench.contact(bench.agents[0])
    bench.contact(*bench.agents[1:])
    bench.step(CLOSED)
    bench.contact(*bench.agents)
    assert bench.step() == 1
    assert update_rows(bench.agents[0])[0].reason == "its size does not fit its round"


def test_rounds_that_keep_failing_spend_less_and_less(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    agent, waits = bench.agents[0], []
    for _ in range(6):
        bench.tell(
            agent, Invitation(bench.cohort().descriptor._replace(nonce=bytes(len(waits))), 1)
        )
        bench.contact(agent, agent)
        waits.append(plan(agent) / HOUR)
        train(agent)
    assert waits == [6, 6, 6, 12, 24, 48]


def test_the_command_line_takes_a_round_through_by_courier(tmp_path, cli):
    bench = Fleet(tmp_path, real_time=True)
    stick = tmp_path / "stick"
    for agent in bench.agents:
        train(agent)
    said = []
    for _ in range(3):
        for agent in bench.agents:
            bench.carry(bench.hub, agent)
            courier.export(agent, role_of(agent), stick)
        said.append(cli(bench.hub, "courier", "import", stick) + cli(bench.hub, "hub", "status"))
    assert "Round 1 has uploads from 0 of 4 members and needs 3" in said[0]
    assert "Round 1 has shares from 0 of 4" in said[1]
    assert "4 share releases" in said[2]
    assert "Round 1 counted: it went into version 1" in said[2]
    assert "in round 1, which waits for other members' shares" in cli(agent, "outbox", "list")


def test_a_member_masks_one_update_for_a_round_even_after_a_restart(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    bench.contact(agent := bench.agents[0])
    train(agent)
    agent.close()
    bench.tell(agent := bench.home("truck-0"), Invitation(bench.cohort().descriptor, DAY))
    bench.leaving(agent)
    assert [row.sequence for row in update_rows(agent)] == [1, None]


def test_a_member_refuses_another_model_under_a_number_that_it_holds(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    other = bench.cohort().descriptor._replace(model_digest=bytes(8))
    bench.tell(bench.agents[0], Invitation(other, DAY))
    assert "is not the one held here" in look(bench.agents[0], status.status)["secure"][0]


def test_a_member_answers_for_one_set_of_uploaders_even_after_a_restart(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    bench.contact(*bench.agents)
    cohort = bench.cohort()
    witnesses = [protocol.witness(s.place, Masking(*s.masking), 0) for s in cohort.seats]
    bench.tell(bench.agents[0], Roll(cohort.descriptor, witnesses))
    bench.agents[0].close()
    with pytest.raises(BadInput, match="a second set of uploaders"):
        bench.tell(agent := bench.home("truck-0"), Roll(cohort.descriptor, witnesses[:3]))
    other_upload = [witnesses[0]._replace(summary=bytes(32)), *witnesses[1:]]
    with pytest.raises(BadInput, match="a second set of uploaders"):
        bench.tell(agent, Roll(cohort.descriptor, other_upload))
    assert len(rows(agent, "outbox", kind="shares")) == 1


def test_a_late_upload_is_refused_and_its_update_is_not_used_again(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    *prompt, late = bench.agents
    bench.carry(bench.hub, late)
    courier.export(late, role_of(late), tmp_path / "slow-stick")
    bench.contact(*prompt)
    bench.step(CLOSED)
    courier.take_in(bench.hub, role_of(bench.hub), tmp_path / "slow-stick")
    bench.contact(*bench.agents)
    assert bench.step() == 1
    (row,) = update_rows(late)
    assert (row.state, row.plain_id) == ("refused", None)
    assert "after its round had closed" in row.reason


def test_a_lapsed_invitation_wastes_no_update(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    bench.carry(bench.hub, agent := bench.agents[0])
    bench.clock.advance(CLOSED)
    bench.carry(agent, bench.hub)
    assert update_rows(agent)[0].sequence is None
    bench.contact(agent)
    assert len(bench.cohort().uploads) == 1


@pytest.mark.parametrize("seconds", [100 * DAY, 1e15])
@pytest.mark.parametrize("was_invited", [False, True])
def test_a_seated_member_that_turns_slow_cannot_hold_its_round_open(tmp_path, seconds, was_invited):
    bench = Fleet(tmp_path)
    bench.open()
    slow_id = bench.agents[0].identity.public.node_id
    role = role_of(bench.hub)
    with bench.hub.write() as tx:
        peer = tx.get(schema.peers, node_id=slow_id)
        tx.update(schema.seats, {"peer_id": slow_id}, told=None)
        mail.supersede(bench.hub, tx, peer, "invitation")
        role.accept(tx, peer, messages.Offer(0, 300, 5, seconds))
        role.prepare(tx, peer)
        if was_invited:
            tx.update(schema.seats, {"peer_id": slow_id}, told=[bench.clock(), seconds])
    assert not rows(bench.hub, "outbox", peer_id=slow_id, kind="invitation", state=State.WAITING)
    bench.contact(*bench.agents[1:])
    assert "truck-0 is in no round" in look(bench.hub, fleet.fleet)["round"]["state"]
    bench.step(5 * DAY if was_invited else CLOSED)
    bench.contact(*bench.agents[1:])
    assert bench.step() == 1


def test_a_round_short_of_uploads_ends_visibly_and_the_next_starts(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    bench.contact(*bench.agents[:2])
    waits = "has uploads from 2 of 4 members and needs 3; it waits for truck-"
    assert waits in look(bench.hub, fleet.fleet)["round"]["state"]
    assert waits in look(bench.hub, status.status)["secure"][0]
    bench.step(2 * DAY)
    seen = look(bench.hub, fleet.fleet)
    assert (
        seen["secure_rounds"][0]["state"] == "failed: 2 of its 4 members uploaded, and it needed 3"
    )
    assert seen["alerts"][0]["kind"] == "round-failed"
    assert "needs 4 active members" in seen["round"]["state"]

    bench.contact(*bench.agents)
    for agent in bench.agents[:2]:
        assert "round 1 failed" in update_rows(agent)[0].reason
        train(agent, planned=True)
    for _ in range(3):
        bench.contact(*bench.agents)
        version = bench.step()
    assert version == 1


def test_a_member_that_would_hold_up_every_round_is_left_out_and_named(tmp_path):
    bench = Fleet(tmp_path, 5)
    with bench.agents[4].write() as tx:
        windows.add(tx, [(Repeating(bench.clock.wall, 30, DAY), Radio(600))])
    bench.open()
    assert len(bench.cohort().seats) == 4
    assert "truck-4 is in no round" in look(bench.hub, fleet.fleet)["round"]["state"]


def test_a_round_short_of_shares_ends_visibly(tmp_path):
    bench = Fleet(tmp_path)
    bench.open()
    bench.contact(*bench.agents)
    bench.step()
    bench.contact(*bench.agents[:2])
    assert "waits for other members' shares" in look(bench.agents[0], status.status)["secure"][0]
    assert bench.step(9 * DAY) is None
    assert bench.cohort().row.note == "2 of its 4 members released shares, and it needed 3"
    assert {update.state for update in rows(bench.hub, "updates")} == {"refused"}


@pytest.mark.parametrize(("frozen", "version"), [(False, 1), (True, None)])
def test_a_revoked_members_upload_never_counts(tmp_path, frozen, version):
    bench = Fleet(tmp_path)
    bench.open()
    bench.contact(*bench.agents)
    if frozen:
        bench.step()
    hub_enrol.revoke(bench.hub, "truck-3")
    bench.step(CLOSED)
    bench.contact(*bench.agents[:3])
    assert bench.step() == version
    assert [update.counted_in for update in rows(bench.hub, "updates")] == [version] * 3 + [None]


def test_keys_may_change_at_each_stage_of_a_round(tmp_path):
    bench = Fleet(tmp_path, 7)
    keys.rotate(bench.agents[0])
    bench.open()
    keys.rotate(bench.agents[1])
    bench.contact(*bench.agents)
    for home in (bench.agents[2], bench.agents[3], bench.hub):
        keys.rotate(home)
    bench.step(CLOSED)
    for agent in bench.agents[:5]:
        bench.carry(agent, bench.hub)
    bench.contact(*bench.agents[:5])
    assert bench.step() == 1
    assert len(rows(bench.hub, "updates", state="counted")) == 6


def test_an_attested_hub_that_restarts_in_a_round_is_sent_the_same_uploads_again(tmp_path):
    with Tsm(tmp_path / "tsm", chip := SnpChip()) as tsm:
        demand = {"measurements": [chip.measurement], "roots": [chip.root]}
        bench = Fleet(tmp_path, attestation=demand)
        bench.open()
        bench.contact(*bench.agents)
        assert {update_rows(agent)[0].sequence for agent in bench.agents} == {None}
        Attester(bench.hub, Image(tsm=tsm.root)).attend()
        for _ in range(2):
            bench.contact(*bench.agents)
            bench.step()
        assert bench.cohort().row.phase == "unmasking"
        for _ in range(2):
            Attester(bench.hub, Image(tsm=tsm.root)).attend()
            assert bench.step() is None
            bench.contact(*bench.agents)
    assert bench.step() == 1
    assert [update.counted_in for update in rows(bench.hub, "updates")] == [1] * 4


def test_the_held_out_set_withholds_a_bad_sum_and_blames_no_one_member(tmp_path):
    bench = Fleet(tmp_path, holdout=blobs(600, seed=99))
    assert bench.whole_round() == 1
    for agent in bench.agents:
        x, y = blobs(20_000, seed=50 + bench.agents.index(agent))
        bench.add(agent, x, (y + 1) % 3)
    for _ in range(3):
        bench.whole_round()
    assert accuracy(held_tensors(bench.hub)) > 0.9
    assert rows(bench.hub, "alerts", kind="withheld")
    assert {row.state for agent in bench.agents for row in update_rows(agent)[-1:]} == {"refused"}
    assert not any(member.suspicion for member in rows(bench.hub, "members"))


def test_one_members_garbage_spoils_only_its_round(tmp_path, monkeypatch):
    bench = Fleet(tmp_path)
    bench.open()
    bench.contact(*bench.agents[:2])
    with monkeypatch.context() as patch:
        patch.setattr(protocol.ring, "add_masks", lambda values, masks: None)
        bench.contact(bench.agents[2])
    bench.step(CLOSED)
    bench.contact(*bench.agents[:3])
    assert bench.step() is None
    assert rows(bench.hub, "alerts", kind="round-failed")
    assert "past what honest members can reach" in bench.cohort().row.note


def test_a_rollback_ends_the_sums_and_updates_that_were_trained_on_it(tmp_path):
    bench = Fleet(tmp_path)
    bench.whole_round()
    bench.open()
    assert bench.cohort(2).row.phase == "unmasking"
    train(bench.agents[0])
    due.roll_back(bench.hub, lambda: recipes.learner_of(bench.hub), 0)
    bench.step()
    bench.contact(*bench.agents)
    assert bench.step() is None
    bench.contact(*bench.agents)
    assert ["rolled back" in row.reason for row in update_rows(bench.agents[0])] == [0, 1, 1]
    assert slots(bench.hub)["global"] == 2


def test_a_large_fleet_splits_into_disjoint_cohorts(tmp_path):
    bench = Fleet(tmp_path, 17)
    bench.open()
    first, second = look(bench.hub, fleet.fleet)["secure_rounds"]
    assert (len(first["members"]), len(second["members"])) == (9, 8)
    assert len({*first["members"], *second["members"]}) == 17
    for _ in range(2):
        bench.contact(*bench.agents)
        bench.step()
    assert bench.step() == 2
    settle(bench.hub)
    assert len(rows(bench.hub, "updates", state="counted")) == 17


@pytest.mark.parametrize(
    "asked", [{"rule": "median"}, {"rule": "trimmed-mean"}, {"weights": "quality"}]
)
def test_rules_that_need_single_updates_are_refused(tmp_path, asked):
    with pytest.raises(BadInput, match="needs to see each update"):
        Fleet(tmp_path, **asked)


@pytest.mark.parametrize("authority", [None, "hub/authority.key"])
def test_a_secure_hub_may_not_hold_the_enrolment_key(tmp_path, authority):
    bench = Fleet(tmp_path / "first", 0)
    (tmp_path / "hub").mkdir()
    home, secure = type(bench.hub)(tmp_path / "hub"), {"aggregation": {"secure": True}}
    with pytest.raises(BadInput, match="must not hold the enrolment key"):
        recipes.found(home, bench.recipe, secure, authority=authority and tmp_path / authority)


def test_secrecy_is_fixed_when_the_hub_is_made(tmp_path):
    secure, plain = Fleet(tmp_path / "secure", 0), Bench(tmp_path / "plain")
    for hub, value in ((secure.hub, "false"), (plain.hub, "true")):
        with pytest.raises(Refused, match="make a new hub"):
            steering.change_setting(hub, "aggregation.secure", value)
    plain.hub.save_settings({"aggregation": {"secure": True}})
    with pytest.raises(Refused, match="make a new hub"):
        look(plain.hub, status.status)
    with pytest.raises(Refused, match="a secure fleet can have none"):
        secure.relay()
