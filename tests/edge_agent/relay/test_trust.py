import cbor2
import pytest

from edge_agent.codec.lattice import Point
from edge_agent.errors import BadInput, Refused
from edge_agent.hub import enrol, publishing
from edge_agent.node import enrolment, mail, messages, versions
from edge_agent.node.messages import Policy, Update
from edge_agent.relay import enrol as relay_enrol
from edge_agent.steering import change_setting
from edge_agent.tiers import Tier
from edge_agent.worker import recipes
from store import models, schema
from tests.edge_agent.relay.steps import pass_down, pass_up, send
from tests.support import Bench, recipe_of, rows, slots, weights
from transport import bundle
from transport.errors import TransportError
from transport.identity import Identity


def settings(home):
    with home.read() as tx:
        return home.settings(tx)


def test_a_model_that_the_relay_signed_is_not_taken(bench, relay):
    agent = bench.agent(hub=relay)
    with relay.write() as tx:
        held = versions.load(tx, models.newest(tx))
        forged = Point(held.layout, held.steps, held.integers + 1)
        publishing.publish(relay, tx, forged, publishing.Optimiser.at_rest(forged.weights()), 1, "")
    assert bench.carry(relay, agent).kinds["model"] == 1
    assert slots(agent)["global"] == 0
    with pytest.raises(TransportError, match="signature"):
        bench.agent("later", hub=relay)


@pytest.mark.parametrize("in_charter", [False, True])
def test_a_relay_cannot_grant_looser_ceilings(bench, relay, in_charter):
    agent, path = bench.agent(hub=relay), bench.folder / "truck.grant"
    grant = enrolment.read_grant(path, agent.identity)[1]
    privacy = grant.policy.settings["privacy"]
    privacy["ceilings"]["secret"] = 7.0
    if in_charter:
        grant = grant._replace(charter=grant.charter._replace(ceilings=privacy["ceilings"]))
    authority = Identity.from_bytes(relay.paths.authority.read_bytes())
    path.write_bytes(enrolment.make_grant(authority, agent.identity.public, grant))
    with pytest.raises(BadInput, match="did not sign" if in_charter else "looser"):
        recipes.join(agent, path, bench.recipe)
    assert settings(agent).privacy.ceiling(Tier.SECRET) == 3


def test_the_stricter_ceiling_of_top_and_relay_reaches_agents(tmp_path):
    bench = Bench(tmp_path, privacy={"ceilings": {"secret": 2}})
    relay = bench.relay(privacy={"ceilings": {"secret": 5, "top_secret": 0.5}})
    with pytest.raises(Refused, match="never looser"):
        change_setting(relay, "privacy.ceilings.unclassified", "9")
    privacy = settings(bench.agent(hub=relay)).privacy
    assert [privacy.ceiling(tier) for tier in Tier] == [8, 2, 0.5]


def test_the_tops_policy_comes_down(bench, relay):
    agent = bench.agent(hub=relay)
    change_setting(bench.hub, "training.steps", "5")
    change_setting(bench.hub, "privacy.ceilings.secret", "6")
    pass_down(bench, relay, agent)
    assert (settings(agent).training.steps, settings(agent).privacy.ceiling(Tier.SECRET)) == (5, 3)


def test_a_relay_takes_no_orders_from_below(bench, relay):
    agent = bench.agent(hub=relay)
    policy = Policy(2**40, settings(agent).for_fleet())
    with agent.write() as tx:
        mail.queue(agent, tx, tx.get(schema.peers, name="hub"), policy)
    assert "takes no policy" in bench.carry(agent, relay).faults[0]


def test_what_a_fleet_without_relays_sends_keeps_its_first_shape(bench):
    agent = bench.agent()
    sealed = cbor2.loads((bench.folder / "truck.grant").read_bytes())[3]
    authority = Identity.from_bytes(bench.hub.paths.authority.read_bytes()).public
    assert len(cbor2.loads(bundle.unseal(agent.identity.opener, authority, sealed)[1])) == 11
    first = cbor2.dumps([1, b"", 0, b"", "secret", 1.0, 9, 9, 0.5, b""], canonical=True)
    assert messages.encode(messages.decode(Update, first)) == first


def test_an_agent_far_behind_gets_one_delta_and_a_damaged_one_a_snapshot(bench, relay):
    talker, sleeper, damaged = [bench.agent(name, hub=relay) for name in "abc"]
    for _ in range(6):
        send(bench, talker, relay)
        pass_up(bench, relay)
        bench.aggregate()
        pass_down(bench, relay, talker)
    with damaged.write() as tx:
        tx.update(schema.blobs, {"id": models.newest(tx).weights_id}, data=b"rot")
    for agent, starts in [(sleeper, [0]), (damaged, [0, None])]:
        for _ in starts:
            bench.carry(relay, agent)
            bench.carry(agent, relay)
        sent = rows(relay, "outbox", kind="model", peer_id=agent.identity.public.node_id)
        assert [row.base_version for row in sent if row.details["version"] == 6] == starts
        assert weights(agent).tobytes() == weights(bench.hub).tobytes()


def test_a_relay_takes_the_fleets_model_in_place_of_its_own(bench):
    home, other = bench.home("relay"), bench.folder / "other.py"
    other.write_text(recipe_of("nn.Linear(4, 2)"))
    recipes.found(home, other, {})
    relay_enrol.init(home, "relay", bench.folder / "relay.request")
    bench.enrol(home)
    assert weights(bench.agent(hub=home)).tobytes() == weights(bench.hub).tobytes()


def test_a_hub_with_agents_or_versions_of_its_own_cannot_join(bench, tmp_path):
    other, request = Bench(tmp_path / "other"), bench.folder / "hub.request"
    relay_enrol.init(other.hub, "other", request)
    enrol.enrol(bench.hub, [request], bench.folder)
    send(other, other.agent(), other.hub)
    other.aggregate()
    for reason in ("has agents", "has published versions"):
        with pytest.raises(Refused, match=reason):
            relay_enrol.init(other.hub, "other", request)
        with pytest.raises(Refused, match=reason):
            recipes.join(other.hub, bench.folder / "other.grant", bench.recipe)
        if reason == "has agents":
            enrol.revoke(other.hub, "truck")
    assert slots(other.hub)["global"] == 1


def test_a_relay_keeps_its_hub_and_its_keys(bench, relay, tmp_path):
    other, request = Bench(tmp_path / "other"), bench.folder / "relay.request"
    with pytest.raises(Refused, match="another hub"):
        bench.enrol(relay, other.hub)
    with pytest.raises(Refused, match="keys"):
        relay_enrol.init(relay, "relay", request, new_keys=True)
    with pytest.raises(BadInput, match="circle"):
        enrol.enrol(relay, [request], bench.folder)
    with pytest.raises(BadInput, match="no agent named"):
        enrol.revoke(relay, "hub")


def test_a_relay_refuses_a_rule_whose_guarantee_it_cannot_keep(bench, relay):
    with pytest.raises(Refused, match="top hub"):
        change_setting(relay, "aggregation.rule", "median")
    with pytest.raises(Refused, match="top hub"):
        bench.relay("robust", aggregation={"rule": "median"})
