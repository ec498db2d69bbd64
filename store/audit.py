"""The audit log: what happened on this node, in plain sentences."""

from store import schema
from store.transaction import Transaction

KEPT_ENTRIES = 100_000
LONGEST_MESSAGE = 2000


def record(tx: Transaction, at: float, event: str, message: str) -> None:
    entry = tx.insert(schema.audit, at=at, event=event, message=message[:LONGEST_MESSAGE])
    if entry > KEPT_ENTRIES:
        tx.delete(schema.audit, id=entry - KEPT_ENTRIES)
