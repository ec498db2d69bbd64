"""Questions about all of a hub's agents at once. Each is one query, however many there are."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sql

from store.schema import members, peers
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


def behind(tx: Transaction, newest: int) -> Sequence[Any]:
    """The id, push rate and undecoded schedule of each agent that a push could bring up to date."""
    return tx.connection.execute(_BEHIND, {"newest": newest}).all()


def with_push_orders(tx: Transaction) -> set[bytes]:
    ordered = sql.select(members.c.peer_id).where(members.c.push_rate.is_not(None))
    return set(tx.connection.scalars(ordered))
