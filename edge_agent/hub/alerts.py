"""What the engineer who answers for the model should look at."""

from enum import StrEnum

from edge_agent.node.home import Home
from store import schema
from store.transaction import Transaction

KEPT_ALERTS = 10_000


class Kind(StrEnum):
    CHANGED = "changed"
    DISTRUSTED = "distrusted"
    TRUSTED = "trusted"
    WITHHELD = "withheld"
    UNJUDGED = "unjudged"
    FORKED = "forked"
    ROUND_FAILED = "round-failed"


def add(
    home: Home, tx: Transaction, kind: Kind, message: str, peer_id: bytes | None = None
) -> None:
    """`message` is a sentence without its full stop, and names the agent if there is one."""
    at = home.clock().wall
    added = tx.insert(schema.alerts, at=at, peer_id=peer_id, kind=kind, message=message)
    tx.delete(schema.alerts, id=added - KEPT_ALERTS)
    home.log(tx, "alert", message)
