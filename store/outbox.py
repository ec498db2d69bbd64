"""Bundles on their way out. Each waits, or has ended in a state that gives its reason."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

import sqlalchemy as sql

from store import schema
from store.transaction import Row, Transaction

KEPT_HISTORY = 20_000
KEPT_BODIES = 50


class State(StrEnum):
    WAITING = "waiting"
    HELD = "held"
    DELIVERED = "delivered"
    COUNTED = "counted"
    REFUSED = "refused"
    EXPIRED = "expired"
    DROPPED = "dropped"
    SUPERSEDED = "superseded"


PENDING = (State.WAITING, State.HELD)
_ENDED_BY = schema.outbox.select().where(
    schema.outbox.c.id <= sql.bindparam("last"),
    schema.outbox.c.state.not_in(PENDING),
    # Those with a body await an outcome. Unlike IS NULL, this walks only the old ids.
    sql.func.coalesce(schema.outbox.c.body_id, 0) == 0,
)
_UNANSWERED_TOO_LONG = (
    schema.outbox.select()
    .where(schema.outbox.c.body_id > 0, schema.outbox.c.state.not_in(PENDING))
    .order_by(schema.outbox.c.sequence.desc())
    .offset(sql.bindparam("kept"))
)


def add(
    tx: Transaction,
    at: float,
    peer_id: bytes,
    kind: str,
    bundle_id: bytes,
    data: bytes,
    details: Mapping[str, Any],
    base_version: int | None = None,
    sequence: int | None = None,
    **columns: Any,
) -> int:
    added = tx.insert(
        schema.outbox,
        bundle_id=bundle_id,
        peer_id=peer_id,
        kind=kind,
        state=State.WAITING,
        bytes=len(data),
        blob_id=tx.add_blob(data),
        queued_at=at,
        base_version=base_version,
        sequence=sequence,
        details=dict(details),
        **columns,
    )
    if added > KEPT_HISTORY:
        # A range, since a bundle may still have been waiting when its turn came.
        for old in tx.connection.execute(_ENDED_BY, {"last": added - KEPT_HISTORY}).all():
            drop_body(tx, old)
            tx.delete(schema.outbox, id=old.id)
    return added


def pending(tx: Transaction, **where: Any) -> Sequence[Row]:
    """What still waits, in sending order: a transfer already begun, then the newest."""
    rows = tx.all(schema.outbox, state=PENDING, **where)
    return sorted(rows, key=lambda row: (row.state == State.HELD, not row.begun, -row.id))


def settle(tx: Transaction, at: float, row: Row, state: State, reason: str) -> None:
    """End a bundle's wait, and free its bytes. An update keeps its body until its outcome."""
    tx.update(
        schema.outbox, {"id": row.id}, state=state, reason=reason, settled_at=at, blob_id=None
    )
    tx.drop_blob(row.blob_id)
    if (row.kind, state) != ("update", State.DELIVERED):
        drop_body(tx, row)
        return
    # A restored hub never gives the outcomes of the updates that it forgot.
    for old in tx.connection.execute(_UNANSWERED_TOO_LONG, {"kept": KEPT_BODIES}).all():
        drop_body(tx, old)


def drop_body(tx: Transaction, row: Row) -> None:
    if row.body_id is not None or row.plain_id is not None:
        tx.update(schema.outbox, {"id": row.id}, body_id=None, plain_id=None)
        tx.drop_blob(row.body_id)
        tx.drop_blob(row.plain_id)


def is_unmasked(row: Row) -> bool:
    """Such an update has no bundle yet, so there is nothing that could be sent."""
    return row.plain_id is not None and row.sequence is None


def last_sequence(tx: Transaction) -> int:
    """The number of this node's newest update."""
    return int(tx.fact("last_update", [0])[0])
