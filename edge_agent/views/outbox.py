"""Outbox rows, each with the reason why it waits or how it ended."""

from typing import Any

from edge_agent.node import sealing
from edge_agent.secure import progress
from edge_agent.views.outlook import Outlook
from scheduler.times import iso
from store import outbox, schema
from store.outbox import State
from store.transaction import Row


def waiting(outlook: Outlook) -> list[dict[str, Any]]:
    ahead: dict[bytes, int] = {}
    listed = []
    for row in outbox.pending(outlook.tx):
        withheld = row.state == State.WAITING and sealing.obstacle(outlook.home, outlook.tx, row)
        if row.state == State.WAITING and outbox.is_unmasked(row):
            withheld = withheld or progress.why_unmasked(outlook.home, outlook.tx)
        reasons = [withheld or _why(outlook, row, ahead.get(row.peer_id)), row.reason]
        if "round" in row.details:
            reasons.append(f"it is for round {row.details['round']}")
        listed.append(_fields(outlook, row, "; ".join(filter(None, reasons))))
        if row.state == State.WAITING and outlook.orders.level.allows(row.kind) and not withheld:
            ahead.setdefault(row.peer_id, row.id)
    return listed


def history(outlook: Outlook, most: int) -> list[dict[str, Any]]:
    ended = tuple(state for state in State if state not in outbox.PENDING)
    rows = outlook.tx.latest(schema.outbox, most, state=ended)
    return [_fields(outlook, row, row.reason) for row in rows]


def one(outlook: Outlook, row: Row) -> dict[str, Any]:
    listed = (fields for fields in waiting(outlook) if fields["id"] == row.id)
    return next(listed, None) or _fields(outlook, row, row.reason)


def _why(outlook: Outlook, row: Row, ahead: int | None) -> str:
    level = outlook.orders.level
    if row.state == State.HELD:
        return "held by the operator"
    if level.kinds is not None and not level.allows(row.kind):
        return f"EMCON {level.name} lets no {row.kind} go"
    upward = outlook.is_upward(row.peer_id)
    if obstacle := outlook.obstacle if upward else outlook.obstacle_downward:
        return obstacle
    if ahead is not None:
        return f"behind {ahead}"
    if not upward:
        return "waits for the agent's receipt" if row.begun else "waits for the agent to call"
    return "being sent; no receipt yet" if row.begun else "next to be sent"


def _fields(outlook: Outlook, row: Row, reason: str) -> dict[str, Any]:
    details = {
        key: row.details[key]
        for key in ("tier", "epsilon", "version", "round")
        if key in row.details
    }
    return {
        "id": row.id,
        "kind": row.kind,
        "to": outlook.tx.get(schema.peers, node_id=row.peer_id).name,
        "sequence": row.sequence,
        "base_version": row.base_version,
        "bytes": row.bytes,
        "state": row.state,
        "reason": reason,
        "begun": row.begun,
        "queued_at": iso(row.queued_at),
        "ended_at": None if row.settled_at is None else iso(row.settled_at),
        "hash": row.bundle_id.hex(),
        **details,
    }
