"""Where a relay's updates are on their way up."""

from typing import Any

from edge_agent.hub import intake
from edge_agent.views.outlook import Outlook, foreseen
from scheduler.times import iso
from store import schema
lazy from edge_agent.agent.downlink import signer
lazy from edge_agent.relay import sums, uplink


def relay(outlook: Outlook) -> dict[str, Any]:
    tx = outlook.tx
    hub, still_open = tx.get(schema.peers, node_id=tx.fact("hub_id")), sums.still_open(tx)
    summed = len(tx.all(schema.updates, sum_id=tuple(row.id for row in still_open)))
    due_at = uplink.due_at(outlook.home, tx, outlook.orders)
    return {
        "hub_address": tx.fact("hub_address"),
        "top_fingerprint": signer(tx, hub).current.fingerprint,
        "last_contact": hub.last_contact_at and iso(hub.last_contact_at),
        "answers_agents": outlook.obstacle_downward is None,
        "updates_collected": len(tx.all(schema.updates, state=intake.BUFFERED)) + summed,
        "updates_awaiting_outcome": len(tx.all(schema.updates, state=intake.RELAYED)) - summed,
        "next_sum": foreseen(max(due_at, outlook.now)),
        "why_no_sum": uplink.obstacle(tx),
    }
