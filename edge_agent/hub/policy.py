"""Changes to the fleet's training settings, on their way to agents that have already joined."""

from typing import Any

from edge_agent.hub import serials
from edge_agent.node.home import Home
from edge_agent.node.messages import Policy
from store import schema
from store.transaction import Row, Transaction


def current(home: Home, tx: Transaction) -> Policy:
    """The settings as they stand, under a new serial if they have changed."""
    settings: dict[str, Any] = home.settings(tx).for_fleet()
    serial, numbered = tx.fact("numbered_policy", [0, None])
    # The demand travels only in grants, where the serial tells a newer one from an older.
    terms = settings | ({"attestation": pinned} if (pinned := demand(home, tx)) else {})
    if numbered != terms:
        serial = serials.after(home, serial)
        tx.set_fact("numbered_policy", [serial, terms])
    return Policy(serial, settings)


def demand(home: Home, tx: Transaction) -> dict[str, Any] | None:
    attestation = home.settings(tx).attestation
    return attestation.model_dump(mode="json") if attestation.measurements else None


def prepare(home: Home, tx: Transaction, peer: Row) -> None:
    told = tx.get(schema.members, peer_id=peer.node_id).policy_serial
    serials.send_once(home, tx, peer, current(home, tx), told)


def delivered(tx: Transaction, row: Row) -> None:
    if row.kind == "policy":
        tx.update(schema.members, {"peer_id": row.peer_id}, policy_serial=row.details["serial"])
