"""An attested hub and its agents, by courier, with a stand-in for the chip and the kernel."""

import os
import shutil

import numpy as np
import pytest

from edge_agent.codec import planes
from edge_agent.errors import BadInput, Failure, Refused
from edge_agent.hub import attested
from edge_agent.hub.attested import Attester, Image
from edge_agent.hub.publishing import Optimiser
from edge_agent.node import courier, demand, guest, hooks, keys, mail, sealing
from edge_agent.node.messages import Evidence, Policy, Update, decode
from edge_agent.relay import uplink
from edge_agent.roles import role_of
from edge_agent.steering import change_setting
from edge_agent.views import outbox as outbox_view
from edge_agent.views.attestation import attestation
from edge_agent.views.outlook import Outlook
from edge_agent.views.status import status
from edge_agent.worker import recipes
from scheduler.units import DAY
from store import models, schema
from tests.attestation.forge import DEBUG_POLICY, SnpChip, Tsm
from tests.edge_agent.relay.steps import PARAMETERS, outcomes, queue, send
from tests.support import Bench, blobs, rows, slots
from transport.errors import TransportError

COUNTED = ("counted", "it went into version 1")


@pytest.fixture
def tsm(tmp_path):
    with Tsm(tmp_path / "tsm", SnpChip()) as serving:
        yield serving


def demand_of(chip):
    return {"measurements": [chip.measurement], "roots": [chip.root]}


@pytest.fixture
def bench(tmp_path, tsm):
    return Bench(tmp_path, attestation=demand_of(tsm.chip))


def start(bench, tsm, recipe=None):
    attester = Attester(bench.hub, Image(recipe, tsm=tsm.root))
    attester.attend()
    return attester


def exchange(bench, agent):
    assert not bench.carry(bench.hub, agent).faults
    assert not bench.carry(agent, bench.hub).faults


def assert_held(bench, agent, why):
    exchange(bench, agent)
    with agent.read() as tx:
        outlook = Outlook.of(agent, tx)
        (waiting,) = outbox_view.waiting(outlook)
        assert why in waiting["reason"]
        assert [each for each in status(outlook)["warnings"] if why in each]
        data = tx.blob(tx.get(schema.outbox, id=waiting["id"]).blob_id)
    with pytest.raises(TransportError, match="for another node"):
        sealing.open_with_any(bench.hub.identity, agent.identity.public, data)
    assert not rows(bench.hub, "updates")


def states(hub):
    return [update.state for update in rows(hub, "updates")]


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_an_update_waits_for_evidence_and_then_counts(bench, tsm, cli):
    agent = bench.agent()
    queue(agent)
    assert_held(bench, agent, "no evidence yet")
    start(bench, tsm)
    exchange(bench, agent)
    assert bench.aggregate() == 1
    exchange(bench, agent)
    assert outcomes(agent) == [COUNTED]
    assert tsm.reports == len(rows(bench.hub, "outbox", kind="evidence")) == 1
    with agent.read() as tx:
        assert status(Outlook.of(agent, tx))["attestation"]["measurement"] == tsm.chip.measurement


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"measurement": "77" * 48}, "not an approved one"),
        ({"policy": DEBUG_POLICY}, "not safe from its host"),
        ({"vendor": "another"}, "not trusted"),
    ],
)
def test_evidence_that_falls_short_holds_updates_until_better_comes(bench, tsm, other, why):
    agent, good = bench.agent(), tsm.chip
    queue(agent)
    tsm.chip = SnpChip(**other)
    start(bench, tsm)
    assert_held(bench, agent, why)
    tsm.chip = good
    start(bench, tsm)
    exchange(bench, agent)
    assert states(bench.hub) == ["buffered"]


def test_good_evidence_does_not_vouch_for_a_key_that_the_host_chose(bench, tsm):
    agent = bench.agent()
    queue(agent)
    start(bench, tsm)
    with bench.hub.write() as tx:
        real = Evidence(*tx.fact("own_evidence"))
        tx.set_fact("own_evidence", real._replace(key=guest.Guest(os.urandom(32)).key))
    assert_held(bench, agent, "bound to other keys")


def test_evidence_ages_while_an_update_waits_and_the_hub_renews_it(bench, tsm):
    agent, attester = bench.agent(), start(bench, tsm)
    exchange(bench, agent)
    queue(agent)
    bench.clock.advance(7 * DAY)
    assert not attester.attend()
    bench.clock.advance(24 * DAY)
    assert_held(bench, agent, "too old")
    assert attester.attend()
    exchange(bench, agent)
    assert states(bench.hub) == ["buffered"]


def test_new_collateral_renews_evidence_and_a_failure_is_retried(bench, tsm):
    attester = Attester(bench.hub, Image(tsm=tsm.root))
    tsm.conflicts = 3
    attester.attend()
    assert "no evidence could be made" in rows(bench.hub, "audit")[-1].message
    bench.clock.advance(60)
    assert attester.attend()
    bench.clock.advance(60)
    assert not attester.attend()
    bench.hub.paths.collateral.mkdir()
    (bench.hub.paths.collateral / "vcek.der").write_bytes(tsm.chip.chain[0])
    bench.clock.advance(60)
    assert attester.attend()


@pytest.mark.parametrize("restart_after", range(5))
def test_an_update_counts_once_wherever_a_restart_falls(bench, tsm, restart_after):
    hub, agent = bench.hub, bench.agent()
    start(bench, tsm)
    exchange(bench, agent)
    steps = [
        lambda: queue(agent),
        lambda: bench.carry(agent, hub),
        lambda: bench.carry(hub, agent),
        bench.aggregate,
        lambda: bench.carry(hub, agent),
    ]
    for number, step in enumerate(steps):
        step()
        if number == restart_after:
            start(bench, tsm)
            keys.rotate(hub)
    for _ in range(2):
        exchange(bench, agent)
        bench.aggregate()
    assert outcomes(agent) == [COUNTED]
    assert states(hub) == ["counted"]
    assert slots(hub)["global"] == rows(hub, "members")[0].updates_received == 1
    assert not rows(agent, "outbox", kind="update")[0].body_id


def test_an_old_stick_brings_back_neither_an_old_key_nor_an_old_copy(bench, tsm):
    hub, agent, down, up = bench.hub, bench.agent(), bench.folder / "down", bench.folder / "up"
    start(bench, tsm)
    exchange(bench, agent)
    queue(agent)
    courier.export(agent, role_of(agent), up)
    start(bench, tsm)
    courier.export(hub, role_of(hub), down)
    start(bench, tsm)
    exchange(bench, agent)
    assert courier.take_in(agent, role_of(agent), down).kinds["evidence"] == 1
    assert courier.take_in(hub, role_of(hub), up).kinds["update"] == 1
    with agent.read() as tx:
        assert demand.verdict(agent, tx).key == hub.guest.key
    assert bench.aggregate() == 1
    assert states(hub) == ["counted"]


@pytest.mark.parametrize("inside", [False, True])
def test_the_hubs_home_never_holds_a_plain_update_or_the_key(tmp_path, tsm, inside, monkeypatch):
    """The hub that is not attested shows that the search can find them."""
    settings = {"attestation": demand_of(tsm.chip)} if inside else {}
    bench = Bench(tmp_path, aggregation={"rule": "median"}, **settings)
    hub, agents, folder = bench.hub, [bench.agent(name) for name in "abc"], tmp_path / "hub"
    if inside:
        start(bench, tsm)
        monkeypatch.delattr("tempfile.TemporaryFile")
    payloads = []
    for seed, agent in enumerate(agents):
        exchange(bench, agent)
        values = np.random.default_rng(seed).integers(-99, 99, PARAMETERS, np.int32)
        payloads.append(planes.pack(values))
        send(bench, agent, hub, 0.001, payload=payloads[-1])
    assert [payload in everything_in(folder) for payload in payloads] == [not inside] * 3
    assert bench.aggregate() == 1
    with hub.read() as tx:
        velocity = Optimiser.of(tx, models.newest(tx), hub.guest).velocity
    assert velocity.any()
    assert (velocity.tobytes() in everything_in(folder)) != inside
    assert not inside or hub.guest.seed not in everything_in(folder)


def test_the_host_cannot_read_an_update_with_the_keys_on_the_disk(bench, tsm):
    agent = bench.agent()
    start(bench, tsm)
    exchange(bench, agent)
    shutil.copytree(bench.hub.paths.folder, bench.folder / "host")
    host = bench.home("host")
    send(bench, agent, host)
    with host.read() as tx:
        assert attested.lacks_key(host, tx)
        update = decode(Update, tx.blob(tx.get(schema.updates).blob_id))
    with pytest.raises(BadInput, match="does not decrypt"):
        guest.Guest(host.identity.exchange_seed).payload_of(update)


def test_a_hub_that_stops_attesting_gets_nothing_from_those_who_demand_it(tmp_path, tsm):
    bench = Bench(tmp_path)
    strict, easy = bench.agent("strict"), bench.agent("easy")
    change_setting(strict, "attestation.roots", tsm.chip.root)
    change_setting(strict, "attestation.measurements", tsm.chip.measurement.upper())
    start(bench, tsm)
    send(bench, easy, bench.hub)  # It has heard nothing yet, so the hub seals this one itself.
    assert rows(bench.hub, "updates")[0].guest_key
    for agent in (easy, strict):
        queue(agent)
        exchange(bench, agent)
        exchange(bench, agent)
    assert states(bench.hub) == ["buffered"] * 3
    Attester(bench.hub, None).attend()
    for agent in (easy, strict):
        exchange(bench, agent)
    assert states(bench.hub) == ["buffered", "buffered", "awaited"]
    assert bench.aggregate() == 1
    with strict.read() as tx:
        assert "no longer runs attested" in demand.verdict(strict, tx).fault


@pytest.mark.parametrize("receipt_first", [False, True])
def test_an_update_counts_though_its_agent_never_heard_of_the_key_that_took_it(
    tmp_path, tsm, receipt_first
):
    bench = Bench(tmp_path)
    agent = bench.agent()
    for version in (1, 2):
        tsm.conflicts = 3
        start(bench, tsm)
        send(bench, agent, bench.hub)
        if receipt_first:
            bench.carry(bench.hub, agent)
        Attester(bench.hub, None).attend()
        assert states(bench.hub)[-1] == "awaited"
        exchange(bench, agent)
        assert bench.aggregate() == version
        exchange(bench, agent)
    assert states(bench.hub) == [state for state, _ in outcomes(agent)] == ["counted"] * 2


def test_a_new_grant_frees_an_agent_from_a_serial_that_the_hub_cannot_reach(bench, tsm):
    hub, agent = bench.hub, bench.agent()
    with hub.write() as tx:
        tx.set_fact("evidence_serial", 2**40)  # as a wrong clock leaves it
    start(bench, tsm)
    exchange(bench, agent)
    with hub.write() as tx:
        tx.set_fact("evidence_serial", None)  # as a backup has it
    start(bench, tsm)
    send(bench, agent, hub)
    exchange(bench, agent)
    assert states(hub) == ["awaited"]
    bench.enrol(agent)
    exchange(bench, agent)
    assert states(hub) == ["buffered"]


@pytest.mark.parametrize(
    ("other", "age", "why"),
    [
        ({}, 0, None),
        ({}, 31 * DAY, "too old"),
        ({"measurement": "77" * 48}, 0, "not an approved one"),
        ({"policy": DEBUG_POLICY}, 0, "not safe from its host"),
        ({"vendor": "another"}, 0, "not trusted"),
    ],
)
def test_a_hub_says_when_its_agents_will_refuse_its_evidence(
    bench, tsm, monkeypatch, other, age, why
):
    monkeypatch.setattr(Outlook, "running", True)
    tsm.chip = SnpChip(**other)
    start(bench, tsm)
    bench.clock.advance(age)
    with bench.hub.read() as tx:
        shown = attestation(Outlook.of(bench.hub, tx))
    assert shown["ok"] == (why is None)
    assert (why or tsm.chip.measurement) in shown["state"]


def test_a_demand_made_after_queueing_holds_what_waits(tmp_path, tsm):
    bench = Bench(tmp_path)
    agent = bench.agent()
    queue(agent)
    change_setting(agent, "attestation.measurements", tsm.chip.measurement)
    assert_held(bench, agent, "no evidence yet")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("measurements", "77" * 48),
        ("max_age", "31d"),
        ("roots", "milan"),
        ("max_vmpl", "1"),
        ("tdx_statuses", "UpToDate,OutOfDate"),
        ("min_tcb.snp", "3"),
    ],
)
def test_an_agent_cannot_loosen_its_grant(bench, key, value):
    change_setting(bench.hub, "attestation.min_tcb.snp", "4")
    with pytest.raises(Refused, match="never looser"):
        change_setting(bench.agent(), f"attestation.{key}", value)


@pytest.mark.parametrize("measurements", [[], ["77" * 48]])
def test_neither_a_settings_file_nor_the_hub_undoes_the_grant(bench, tsm, measurements):
    hub, agent = bench.hub, bench.agent()
    agent.save_settings({"attestation": {"measurements": measurements}})
    change_setting(hub, "attestation.measurements", "77" * 48)
    with hub.write() as tx:
        offered = hub.settings(tx).for_fleet() | {"attestation": {"measurements": []}}
        policy, details = Policy(2**40, offered), {"serial": 0, "updates": []}
        mail.queue(hub, tx, tx.get(schema.peers), policy, details)
        tx.update(schema.outbox, {}, kind="outcomes")  # Or the real policy would replace it.
    assert "nothing else" in bench.carry(hub, agent).faults[0]
    with hub.write() as tx:
        tx.update(schema.outbox, {"kind": "outcomes"}, state="dropped")
    tsm.chip = SnpChip(measurement="77" * 48)
    start(bench, tsm)
    queue(agent)
    assert_held(bench, agent, "not an approved one")


def test_an_agent_can_tighten_its_grant(bench, tsm):
    agent = bench.agent()
    start(bench, tsm)
    queue(agent)
    change_setting(agent, "attestation.min_tcb.snp", "25")
    assert_held(bench, agent, "below the minimum of 25")
    change_setting(agent, "attestation.min_tcb.snp", "24")
    exchange(bench, agent)
    assert states(bench.hub) == ["buffered"]


def test_an_old_grant_does_not_lift_a_newer_ones_demand(tmp_path, tsm):
    bench = Bench(tmp_path)
    agent = bench.agent()
    old = shutil.copy(tmp_path / "truck.grant", tmp_path / "old.grant")
    change_setting(bench.hub, "attestation.measurements", tsm.chip.measurement)
    bench.enrol(agent)
    recipes.join(agent, old, bench.recipe)
    queue(agent)
    assert_held(bench, agent, "no evidence yet")


def test_a_bad_demand_is_named(bench):
    with pytest.raises(BadInput, match="96 hex digits"):
        change_setting(bench.hub, "attestation.measurements", "abc")
    with pytest.raises(BadInput, match="not one of"):
        change_setting(bench.hub, "attestation.min_tcb.microcod", "1")


def test_relays_are_refused_everywhere(bench, tsm, tmp_path):
    with pytest.raises(Refused, match="relay"):
        bench.relay()
    plain = Bench(tmp_path / "plain")
    relay = plain.relay()
    agent = plain.agent(hub=relay)
    for home in (plain.hub, relay, agent):
        with pytest.raises(Refused, match="relay"):
            change_setting(home, "attestation.measurements", tsm.chip.measurement)
    for home in (plain.hub, relay):
        with pytest.raises(Refused, match="relay"):
            Attester(home, Image())
    agent.save_settings({"attestation": demand_of(tsm.chip)})
    with pytest.raises(Refused, match="relays"):
        plain.enrol(agent, relay)
    send(plain, agent, relay)
    assert not rows(relay, "updates")


def test_the_guest_runs_no_code_from_its_home(tmp_path, tsm):
    bench = Bench(tmp_path, holdout=blobs(300), attestation=demand_of(tsm.chip))
    hub, agent, marker = bench.hub, bench.agent(), tmp_path / "ran"
    with pytest.raises(Refused, match="--attested"):
        Attester(hub, None)
    with pytest.raises(Refused, match="--recipe"):
        start(bench, tsm)
    start(bench, tsm, bench.recipe)
    with hub.write() as tx:
        tx.set_fact("recipe", {"source": f"open({str(marker)!r}, 'w')", "origin": "theirs.py"})
    change_setting(hub, "emcon.command", f"touch {marker}")
    assert "runs no command" in hooks.announce_emcon(hub)
    exchange(bench, agent)
    send(bench, agent, hub, 1e-4)
    assert bench.aggregate() == 1
    assert rows(hub, "versions")[-1].score is not None
    assert not marker.exists()
    hub.guest = None
    with pytest.raises(Failure, match="only the daemon"):
        bench.aggregate()


def test_a_host_cannot_make_the_guest_store_sums_as_a_relay_does(bench, tsm):
    agent, other = bench.agent(), bench.agent("other")
    start(bench, tsm)
    exchange(bench, agent)
    send(bench, agent, bench.hub, 0.001)
    with bench.hub.write() as tx:
        tx.set_fact("hub_id", other.identity.public.node_id)
    with pytest.raises(Refused, match="cannot act as a relay"):
        uplink.pass_up(bench.hub, None, forced=True)
