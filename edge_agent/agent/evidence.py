"""Taking in a hub's evidence, and sending again what its last guest key took with it."""

from edge_agent.node import demand, guest, sealing
from edge_agent.node.enrolment import Grant
from edge_agent.node.home import Home
from edge_agent.node.messages import Evidence
from edge_agent.settings import Attestation, validated
from store import schema
from store.outbox import State
from store.transaction import Row, Transaction

_AGAIN = "sent again, since the hub's guest key has changed"


def pin(tx: Transaction, grant: Grant) -> None:
    """Only a grant sets the demand, and an old one that is used again does not undo a newer."""
    if grant.attestation is not None:
        validated(Attestation, grant.attestation, "the grant")
    if grant.policy.serial >= tx.fact("demand", [0])[0]:
        tx.set_fact("demand", [grant.policy.serial, grant.attestation])
        # A restored hub may never reach a serial that a wrong clock or a thief has left here.
        if held := demand.newest_evidence(tx):
            tx.set_fact("hub_evidence", held._replace(serial=0))


def take(home: Home, tx: Transaction, hub: Row, evidence: Evidence) -> None:
    held = demand.newest_evidence(tx)
    if held and evidence.serial <= held.serial:
        return
    if evidence.key:
        guest.seal(evidence.key, b"", b"trial")  # An unusable key is refused before it is kept.
    tx.set_fact("hub_evidence", evidence)
    verdict = demand.verdict(home, tx)
    good = "the hub's evidence passes" if verdict.attested else "the hub's guest key has changed"
    home.log(tx, "attestation", f"updates are held: {verdict.fault}" if verdict.fault else good)
    send_again(home, tx, hub)


def send_again(home: Home, tx: Transaction, hub: Row) -> None:
    """The hub knows each update by its digest, so one that has already counted is ignored."""
    if (evidence := demand.newest_evidence(tx)) is None:
        return
    for row in tx.all(schema.outbox, state=State.DELIVERED, peer_id=hub.node_id, kind="update"):
        if sealing.missed_guest_key(home, hub, row, evidence):
            waiting = {"state": State.WAITING, "reason": _AGAIN, "begun": False, "settled_at": None}
            tx.update(schema.outbox, {"id": row.id}, **waiting)
            sealing.seal_again(home, tx, hub, row)
            home.log(tx, "outbox", f"update {row.id} is {_AGAIN}")
