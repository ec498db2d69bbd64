"""A hub's view of its round and its agents."""

import math
from collections import Counter
from typing import Any

from edge_agent.hub import intake, rounds, schedules
from edge_agent.node.home import require_hub
from edge_agent.views.outlook import Outlook, window_fields
from scheduler.times import iso
from store import models, schema
from store.transaction import Row
from transport.identity import PublicIdentity

_REFUSALS_SHOWN = 3


def fleet(outlook: Outlook) -> dict[str, Any]:
    tx = outlook.tx
    require_hub(tx)
    newest = models.newest(tx)
    current = rounds.current(tx, outlook.home.settings(tx).aggregation, outlook.orders.anchor)
    closes_at = iso(current.closes_at) if math.isfinite(current.closes_at) else None
    agents = [_agent(outlook, member) for member in tx.all(schema.members)]
    return {
        "version": newest.number,
        "fingerprint": outlook.home.identity.public.fingerprint,
        "enrolment_fingerprint": PublicIdentity.from_bytes(tx.fact("authority")).fingerprint,
        "holdout": None if newest.score is None else {tx.fact("measure"): newest.score},
        "round": {
            "updates": len(current.updates),
            "state": current.waits_for,
            "closes_at": closes_at,
        },
        "agents": sorted(agents, key=lambda agent: (agent["revoked"], agent["name"])),
    }


def _agent(outlook: Outlook, member: Row) -> dict[str, Any]:
    peer = outlook.tx.get(schema.peers, node_id=member.peer_id)
    updates = outlook.tx.all(schema.updates, peer_id=member.peer_id)
    states = Counter(update.state for update in updates)
    refused = [update for update in updates if update.reason]
    window = next(schedules.windows_of(member, outlook.now), None)
    return {
        "name": peer.name,
        "fingerprint": PublicIdentity.from_bytes(peer.public_identity).fingerprint,
        "revoked": peer.revoked,
        "last_contact": peer.last_contact_at and iso(peer.last_contact_at),
        "next_window": window and window_fields(window),
        "version": member.held_version,
        "epsilon_spent": member.epsilon,
        "runs_left": member.runs_left,
        "updates_received": member.updates_received,
        "updates_counted": states["counted"],
        "updates_buffered": states[intake.BUFFERED],
        "updates_refused": len(refused),
        "refusals": [update.reason for update in refused[-_REFUSALS_SHOWN:]],
        "alert": member.alert or None,
    }
