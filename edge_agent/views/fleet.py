"""A hub's view of its round and its agents."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from edge_agent.errors import BadInput
from edge_agent.hub import intake, rounds, schedules
from edge_agent.node.home import is_secure, require_hub
from edge_agent.node.mail import identity_of
from edge_agent.secure import progress
from edge_agent.views.outlook import Outlook, foreseen, window_fields
from edge_agent.views.relay import relay
from edge_agent.wording import capitalised, count, short_time
from scheduler.clock import Instant
from scheduler.times import iso
from store import fleet as questions
from store import models, schema
from store.transaction import Row
from transport.identity import PublicIdentity

MEASURES = ("norm", "variance", "cosine", "effect")
_REFUSALS_SHOWN = 3
_UPDATES_SHOWN, _UPDATES_OF_ONE = 5, 15
_ALERTS_SHOWN = 20


def fleet(outlook: Outlook, name: str | None = None, alerts: int = _ALERTS_SHOWN) -> dict[str, Any]:
    """With a name, only that agent and its alerts, and more of its updates."""
    tx = outlook.tx
    require_hub(tx)
    newest = models.newest(tx)
    peers = {peer.node_id: peer for peer in tx.all(schema.peers)}
    members = sorted(tx.all(schema.members), key=lambda member: _place(peers[member.peer_id]))
    whose = {}
    if name is not None:
        members = [m for m in members if peers[m.peer_id].name.casefold() == name.casefold()]
        if not members:
            raise BadInput(f"no agent is named {name!r}; `edge-agent hub status` lists them")
        whose["peer_id"] = tuple(member.peer_id for member in members)
    uncounted = defaultdict(list)
    for peer_id, *kind in questions.uncounted(tx):
        uncounted[peer_id].append(kind)
    upward = relay(outlook) if outlook.is_relay else None
    shown = _UPDATES_SHOWN if name is None else _UPDATES_OF_ONE
    return {
        "version": newest.number,
        "fingerprint": outlook.home.identity.public.fingerprint,
        "enrolment_fingerprint": PublicIdentity.from_bytes(tx.fact("authority")).fingerprint,
        "holdout": None if newest.score is None else {tx.fact("measure"): newest.score},
        "classes": [
            {"name": label, "records": records, "score": score}
            for label, records, score in newest.class_scores or ()
        ],
        **(_secure_rounds(outlook) if is_secure(tx) else _plain_round(outlook, upward)),
        "relay": upward,
        "agents": [
            _agent(outlook, peers[member.peer_id], member)
            | _tally(member, uncounted[member.peer_id])
            | {"updates": list(map(_update, questions.latest_updates(tx, member.peer_id, shown)))}
            for member in members
        ],
        "alerts": [
            {
                "at": iso(alert.at),
                "agent": alert.peer_id and peers[alert.peer_id].name,
                "kind": alert.kind,
                "message": alert.message,
            }
            for alert in tx.latest(schema.alerts, alerts, **whose)
        ],
    }


def describe_round(fields: dict[str, Any]) -> str:
    current, at = fields["round"], fields["round"]["closes_at"]
    until = f", until {short_time(at)}" if at else ""
    if fields["secure_rounds"] is not None:
        return f"{capitalised(current['state'])}{until}."
    held = count(current["updates"], "update")
    return f"The round holds {held} and {current['state']}{until}."


def concern(agent: dict[str, Any]) -> str | None:
    """Why the hub is setting this agent's updates aside, as a clause."""
    if agent["revoked"]:
        return None
    distrust = agent["distrusted_since"] and f"distrusted since {agent['distrusted_since'][:10]}"
    return agent["alert"] or (distrust and f"{distrust}, so its updates are set aside") or None


def _place(peer: Row) -> tuple[bool, str]:
    return peer.revoked, peer.name


def _plain_round(outlook: Outlook, upward: dict[str, Any] | None) -> dict[str, Any]:
    current = _round(outlook) if upward is None else _round_of_relay(upward)
    return {"round": current, "secure_rounds": None}


def _secure_rounds(outlook: Outlook) -> dict[str, Any]:
    """`round` speaks of all that are open, and closes with the oldest."""
    tx, listed = outlook.tx, progress.rounds(outlook.home, outlook.tx)
    state = "; ".join(progress.hub_summary(outlook.home, tx, listed))
    listed = [
        each | {"moves_at": each["moves_at"] and foreseen(each["moves_at"])} for each in listed
    ]
    oldest = next((each for each in listed if each["moves_at"]), None)
    current = {
        "updates": len(tx.all(schema.updates, state=intake.BUFFERED)),
        "state": state,
        "closes_at": oldest and oldest["moves_at"],
    }
    return {"round": current, "secure_rounds": listed}


def _round(outlook: Outlook) -> dict[str, Any]:
    settings = outlook.home.settings(outlook.tx).aggregation
    current = rounds.current(outlook.tx, settings, outlook.orders.anchor)
    closes_at = foreseen(current.closes_at)
    return {"updates": len(current.updates), "state": current.waits_for, "closes_at": closes_at}


def _round_of_relay(upward: dict[str, Any]) -> dict[str, Any]:
    obstacle = upward["why_no_sum"]
    return {
        "updates": upward["updates_collected"],
        "state": f"waits, since {obstacle}" if obstacle else "waits to be summed for the hub above",
        "closes_at": upward["next_sum"],
    }


def _agent(outlook: Outlook, peer: Row, member: Row) -> dict[str, Any]:
    window = next(schedules.windows_of(member, outlook.now), None)
    return {
        "name": peer.name,
        "fingerprint": identity_of(peer).fingerprint,
        "revoked": peer.revoked,
        "speaks_for": member.speaks_for,
        "last_contact": peer.last_contact_at and iso(peer.last_contact_at),
        "next_window": window and foreseen(window.start) and window_fields(window),
        "version": member.held_version,
        "epsilon_spent": member.epsilon,
        "runs_left": member.runs_left,
        "alert": member.alert or None,
        "suspicion": member.suspicion or 0.0,
        "distrusted_since": None if member.distrusted_at is None else iso(member.distrusted_at),
    }


def _tally(member: Row, uncounted: Sequence[Sequence[Any]]) -> dict[str, Any]:
    states: Counter[str] = Counter()
    for state, _, number in uncounted:
        states[state] += number
    refusals = [(reason, number) for _, reason, number in uncounted if reason]
    return {
        "updates_received": member.updates_received,
        "updates_counted": member.updates_received - states.total(),
        "updates_buffered": states[intake.BUFFERED],
        "updates_relayed": states[intake.RELAYED],
        "updates_awaited": states[intake.AWAITED],
        "updates_refused": sum(number for _, number in refusals),
        "refusals": [reason for reason, _ in refusals[-_REFUSALS_SHOWN:]],
    }


def _update(update: Row) -> dict[str, Any]:
    return {
        "sequence": update.sequence,
        "received_at": iso(Instant(*update.received).wall),
        "base_version": update.base_version,
        "state": update.state,
        "reason": update.reason or None,
        **{measure: getattr(update, measure) for measure in MEASURES},
    }
