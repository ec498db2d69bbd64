"""Questions about all of a hub's agents at once. None reads a whole history into memory."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sql

from store.outbox import State
from store.schema import inbox, members, outbox, peers, updates, versions
from store.transaction import Transaction

_BEHIND = (
    sql.select(
        members.c.peer_id,
        members.c.push_rate,
        sql.type_coerce(members.c.schedule, sql.LargeBinary),
    )
    .join(peers)
    .where(~peers.c.revoked, peers.c.address.is_not(None))
    .where(members.c.held_version.is_distinct_from(sql.bindparam("newest")))
    .order_by(members.c.peer_id)
)
_LATEST_UPDATES = (
    updates.select()
    .where(updates.c.peer_id == sql.bindparam("peer_id"))
    .order_by(updates.c.sequence.desc(), updates.c.id.desc())
    .limit(sql.bindparam("most"))
)
# Nearly every update is counted. As two ranges, unlike "!=", the others are found by the index.
_UNCOUNTED = sql.or_(updates.c.state < "counted", updates.c.state > "counted")


def behind(tx: Transaction, newest: int) -> Sequence[Any]:
    """The id, push rate and undecoded schedule of each agent that a push could bring up to date."""
    return tx.connection.execute(_BEHIND, {"newest": newest}).all()


def held_versions(tx: Transaction) -> set[int]:
    """Those from which a delta may yet be wanted, as it never is by a revoked agent."""
    held = sql.select(members.c.held_version).join(peers).where(~peers.c.revoked)
    return set(tx.connection.scalars(held))


def with_push_orders(tx: Transaction) -> set[bytes]:
    ordered = sql.select(members.c.peer_id).where(members.c.push_rate.is_not(None))
    return set(tx.connection.scalars(ordered))


def latest_updates(tx: Transaction, peer_id: bytes, most: int) -> Sequence[Any]:
    """Oldest first, in the order in which the agent made them."""
    return tx.connection.execute(_LATEST_UPDATES, {"peer_id": peer_id, "most": most}).all()[::-1]


def uncounted(tx: Transaction) -> Sequence[Any]:
    """The agent, state, reason and number of updates not counted, by when each last occurred."""
    kind = updates.c.peer_id, updates.c.state, updates.c.reason
    ids = sql.select(updates.c.id).where(_UNCOUNTED)
    query = sql.select(*kind, sql.func.count()).where(updates.c.id.in_(ids)).group_by(*kind)
    return tx.connection.execute(query.order_by(sql.func.max(updates.c.id))).all()


def counted_since(tx: Transaction, version: int) -> Sequence[Any]:
    """Each agent's most records and agents in an update that a later, standing version holds."""
    most = (sql.func.max(updates.c[name]).label(name) for name in ("records", "agents"))
    query = sql.select(updates.c.peer_id, *most)
    query = query.join(versions, versions.c.number == updates.c.counted_in)
    query = query.where(versions.c.number > version, ~versions.c.withdrawn)
    return tx.connection.execute(query.group_by(updates.c.peer_id)).all()


def scores(tx: Transaction) -> Sequence[Any]:
    """Each version's number and score, whether it was withdrawn, and whether it has classes."""
    by_class = versions.c.class_scores.is_not(None).label("by_class")
    query = sql.select(versions.c.number, versions.c.score, versions.c.withdrawn, by_class)
    return tx.connection.execute(query.order_by(versions.c.number)).all()


def received(tx: Transaction, start: float, step: float) -> Sequence[Any]:
    """Bytes of bundles taken in: the peer, how many steps after `start`, and the sum."""
    return _bytes_by_step(tx, inbox.c.received_at, start, step)


def delivered(tx: Transaction, start: float, step: float) -> Sequence[Any]:
    """The same for bundles sent, at the time that their receipts came."""
    return _bytes_by_step(tx, outbox.c.settled_at, start, step, outbox.c.state == State.DELIVERED)


def _bytes_by_step(
    tx: Transaction, at: sql.ColumnElement[float], start: float, step: float, *conditions: Any
) -> Sequence[Any]:
    columns, place = at.table.c, sql.cast((at - start) / step, sql.Integer)
    query = sql.select(columns.peer_id, place, sql.func.sum(columns.bytes))
    query = query.where(at >= start, *conditions).group_by(columns.peer_id, place)
    return tx.connection.execute(query).all()
