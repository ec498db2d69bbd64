"""Becoming a member: making keys and a request, then taking in the grant."""

from pathlib import Path
from typing import Any

from edge_agent.agent import deployment, downlink, evidence, policy, updates
from edge_agent.codec.lattice import Point
from edge_agent.codec.layout import Layout
from edge_agent.errors import BadInput, Refused
from edge_agent.node import demand, enrolment, keys, mail, versions
from edge_agent.node.enrolment import Grant
from edge_agent.node.home import Home, require_agent
from edge_agent.settings import resolve
from store import models, outbox, schema
from store.files import SHARED, write_atomically
from store.transaction import Row, Transaction
from transport.identity import PublicIdentity
from transport.lineage import Lineage
from transport.udp import split_address


def init(home: Home, name: str, request: Path, *, new_keys: bool = False) -> None:
    """On an existing agent this asks to enrol again, and the ledger stays."""
    enrolment.check_request(home.paths.folder, name, request)
    if home.exists:
        with home.write() as tx:
            require_agent(tx)
            if new_keys:
                _leave_fleet(home, tx, "this agent's keys were replaced")
                tx.set_fact("halted_at", None)
                tx.set_fact("keys_left", None)
                home.make_keys()
            tx.set_fact("name", name)
    else:
        with home.founding("agent", name) as tx:
            tx.set_fact("record_key", home.random_bytes(32))
    write_atomically(request, enrolment.make_request(home.identity, name), mode=SHARED)


def join(
    home: Home,
    authority: PublicIdentity,
    grant: Grant,
    recipe: dict[str, str] | None,
    address: str | None,
) -> dict[str, Any]:
    with home.write() as tx:
        require_agent(tx)
        joined = take_grant(home, tx, authority, grant, recipe, address)
        tx.set_fact("authority", authority.to_bytes())
    deployment.publish(home)
    return joined


def take_grant(
    home: Home,
    tx: Transaction,
    authority: PublicIdentity,
    grant: Grant,
    recipe: dict[str, str] | None,
    address: str | None,
) -> dict[str, Any]:
    """What joining is for an agent and for a relay alike."""
    resolve(home.own_settings(), grant.policy.settings, "the grant")
    lineage, signer = Lineage.from_bytes(grant.hub), enrolment.signer_of(grant)
    layout = Layout.from_wire(grant.layout)
    point = Point.from_snapshot(layout, grant.snapshot)
    generation = versions.verify_old(signer, grant.manifest._replace(digest=point.digest()))
    if address is not None:
        split_address(address)

    hub_id = lineage.first.node_id
    known = tx.fact("hub_id") == hub_id and tx.get(schema.peers, node_id=hub_id)
    _require_no_less_secrecy(tx, authority, grant, same_hub=bool(known))
    if known and signer.first == (held_signer := downlink.signer(tx, known)).first:
        signer = held_signer if signer.begins(held_signer) else signer
    else:
        _leave_fleet(home, tx, "this agent joined another hub")
        _forget_models(tx)
        tx.set_fact("hub_address", None)
    _mend_history(home, tx, grant)
    hub = keys.lineage_of(_know_hub(home, tx, lineage)).current
    charter = grant.charter and grant.charter._replace(signer=signer.to_bytes())
    address = address or tx.fact("hub_address") or grant.address
    facts = {"hub_id": hub.node_id, "hub_address": address, "charter": charter}
    facts["secure"] = grant.secrecy and grant.secrecy.smallest_cohort
    facts |= {"name": grant.name, "recipe": recipe, "announced": None}
    for key, value in facts.items():
        tx.set_fact(key, value)
    if grant.columns:
        tx.set_fact("columns", grant.columns)
    policy.take_granted(tx, grant.policy)
    evidence.pin(tx, grant)
    demanded = demand.demanded(home, tx)
    if demanded and charter:
        raise Refused("attestation is demanded here, and a fleet with relays cannot be attested")
    versions.set_model(tx, layout, grant.frozen)
    held = models.numbers(tx)
    if grant.manifest.number > held.get(models.Slot.GLOBAL, -1):
        versions.save(tx, home.clock().wall, grant.manifest, point, generation=generation)
        models.point(tx, models.Slot.GLOBAL, grant.manifest.number)
    if not held:
        tx.update(schema.versions, {"number": grant.manifest.number}, passed_trial=True)
        models.point(tx, models.Slot.DEPLOYED, grant.manifest.number)
    home.log(tx, "join", f"joined hub {hub.fingerprint} as {grant.name}")
    return {
        "name": grant.name,
        "fingerprint": home.identity.public.fingerprint,
        "hub_fingerprint": hub.fingerprint,
        "top_fingerprint": signer.current.fingerprint,
        "enrolment_fingerprint": authority.fingerprint,
        "measurements": list(demanded[-1].measurements) if demanded else [],
        "smallest_cohort": facts["secure"],
        "hub_address": address,
        "version": grant.manifest.number,
    }


def is_copy(tx: Transaction, grant: Grant) -> bool:
    """A hub that has had more updates from these keys than this home made knows it for a copy."""
    return bool(tx.fact("halted") or grant.last_sequence > outbox.last_sequence(tx))


def drop_waiting(home: Home, tx: Transaction, reason: str, **where: Any) -> None:
    for row in outbox.pending(tx, **where):
        updates.abandon(home, tx, row, outbox.State.DROPPED, reason)


def _require_no_less_secrecy(
    tx: Transaction, authority: PublicIdentity, grant: Grant, *, same_hub: bool
) -> None:
    """Whoever runs a secure hub could otherwise undo it all by handing over a new grant."""
    pinned, granted = tx.fact("secure", 0), grant.secrecy.smallest_cohort if grant.secrecy else 0
    other_key = pinned and authority.to_bytes() != tx.fact("authority")
    if (same_hub and (granted != pinned or other_key)) or (granted and grant.charter):
        raise Refused("this grant would change the secure mode or enrolment key of its hub")
    if granted < pinned and mail.member(tx, tx.fact("hub_id")):
        raise Refused(
            "this agent is in a secure fleet, and this grant would hide its updates less; "
            "to leave that fleet on purpose, run `init --new-keys` and enrol again"
        )


def _know_hub(home: Home, tx: Transaction, granted: Lineage) -> Row:
    """An old grant brings no retired key back. Where chains part, the enrolment key decides."""
    node_id, first = granted.first.node_id, granted.first.to_bytes()
    tx.put(schema.peers, node_id=node_id, name="hub", public_identity=first, revoked=False)
    if not granted.begins(keys.lineage_of(hub := tx.get(schema.peers, node_id=node_id))):
        keys.adopt(home, tx, hub, granted)
    return tx.get(schema.peers, node_id=node_id)


def _mend_history(home: Home, tx: Transaction, grant: Grant) -> None:
    if tx.fact("halted") and grant.last_sequence < tx.fact("halted_at", 0):
        raise BadInput("this grant is older than the hub's stop; get a new one with `hub enroll`")
    if is_copy(tx, grant):
        made = outbox.last_sequence(tx)
        tx.update(schema.blocks, {}, retired=True)
        updates.abandon_run(home, tx, "this home was restored or cloned")
        tx.set_fact("halted", None)
        tx.set_fact("last_update", [max(made, grant.last_sequence), b""])
        home.log(tx, "fork", "this home's ledger may have gone back, so every block is retired")


def _leave_fleet(home: Home, tx: Transaction, reason: str) -> None:
    drop_waiting(home, tx, reason)
    updates.abandon_run(home, tx, reason)
    # No outcome can reach it now, so it must not wait for one.
    unanswered = {"kind": "update", "state": outbox.State.DELIVERED}
    tx.update(schema.outbox, unanswered, reason=f"its outcome is unknown, because {reason}")
    for row in tx.all(schema.outbox, **unanswered):
        outbox.drop_body(tx, row)
    tx.update(schema.blocks, {}, trained_on=None)
    tx.update(schema.peers, {}, revoked=True, link_state=None, followed=0)


def _forget_models(tx: Transaction) -> None:
    models.forget_all(tx)
    updates.clear_residual(tx)
    of_models = "delta_start", "deploy_held", "fork", "halted_at"
    of_rounds = "invitation", "declined", "offered"
    for fact in (*of_models, *of_rounds, "policy_serial", "demand", "hub_evidence"):
        tx.set_fact(fact, None)
