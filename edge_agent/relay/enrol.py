"""A hub becomes a relay: it asks to join another hub, and takes in the grant."""

from pathlib import Path
from typing import Any

from edge_agent.agent import enrol as agent_enrol
from edge_agent.errors import BadInput, Refused
from edge_agent.hub import attested, intake
from edge_agent.hub.enrol import NO_SECURE_RELAYS
from edge_agent.node import enrolment, mail
from edge_agent.node.enrolment import Grant
from edge_agent.node.home import Home, is_relay, is_secure
from edge_agent.relay import sums, uplink
from store import models, schema
from store.files import SHARED, write_atomically
from store.transaction import Transaction
from transport.identity import PublicIdentity
from transport.lineage import Lineage

_START_AFRESH = "make the relay with `hub init` in a new home, and enrol the agents there"


def init(home: Home, name: str, request: Path, *, new_keys: bool = False) -> None:
    enrolment.check_request(home.paths.folder, name, request)
    if new_keys:
        reason = "a hub's agents know it by its keys, so they change only by `keys rotate`"
        raise Refused(f"{reason}; if they were revoked, {_START_AFRESH}")
    with home.write() as tx:
        _require_fit(home, tx)
        tx.set_fact("name", name)
    data = enrolment.make_request(home.identity, name, relay=True)
    write_atomically(request, data, mode=SHARED)


def join(
    home: Home,
    authority: PublicIdentity,
    grant: Grant,
    recipe: dict[str, str] | None,
    address: str | None,
) -> dict[str, Any]:
    if grant.charter is None:
        raise BadInput(
            "this grant is for an agent; enrol the request that `init` makes on this hub"
        )
    with home.write() as tx:
        _require_fit(home, tx)
        same_hub = tx.fact("hub_id") == Lineage.from_bytes(grant.hub).first.node_id
        top = Lineage.from_bytes(grant.charter.signer).first.to_bytes()
        if is_relay(tx) and not (same_hub and tx.fact("charter")[0].startswith(top)):
            raise Refused(f"this relay belongs to another hub already; {_START_AFRESH}")
        if agent_enrol.is_copy(tx, grant):
            _set_all_aside(home, tx)
        joined = agent_enrol.take_grant(home, tx, authority, grant, recipe, address)
        tx.set_fact("classes", grant.classes)
        models.point(tx, models.Slot.DEPLOYED, models.newest(tx).number)
    return joined | {"relay": True}


def _require_fit(home: Home, tx: Transaction) -> None:
    """A relay's versions are the top hub's, so it can keep none of its own, nor can its agents."""
    uplink.require_mean(home.settings(tx).aggregation)
    if is_secure(tx):
        raise Refused(NO_SECURE_RELAYS)
    if attested.is_attested(home, tx):
        raise Refused(f"{attested.NO_RELAYS} with attestation; {_START_AFRESH}")
    if is_relay(tx):
        return
    if any(mail.member(tx, member.peer_id) for member in tx.all(schema.members)):
        raise Refused(f"this hub has agents, which take only models that it signs; {_START_AFRESH}")
    if models.newest(tx).number > 0:
        raise Refused(f"this hub has published versions, which would be lost; {_START_AFRESH}")


def _set_all_aside(home: Home, tx: Transaction) -> None:
    """The home that this one is a copy of may have passed up any of them already."""
    reason = "its relay was restored from a copy, and cannot tell whether it has counted"
    for update in tx.all(schema.updates, state=intake.BUFFERED):
        intake.conclude(home, tx, update, "expired", reason)
    for row in tx.all(schema.sums):
        sums.end(home, tx, row, "expired", reason)
    agent_enrol.drop_waiting(home, tx, "this relay was restored from a copy", kind="update")
