"""What each secure round waits for, in words."""

from typing import Any

from edge_agent.node import messages
from edge_agent.node.home import Home, is_hub, is_secure
from edge_agent.node.messages import Descriptor
from scheduler.clock import Instant
from store import outbox, schema
from store.outbox import State
from store.transaction import Transaction
lazy from edge_agent.agent import updates
lazy from edge_agent.hub.rounds import enrolled
lazy from edge_agent.secure import cohorts, protocol, rosters

_ENDED_SHOWN, _NAMES_SHOWN = 3, 6


def summary(home: Home, tx: Transaction) -> list[str] | None:
    """A sentence for each round that concerns this node; None unless its fleet is secure."""
    if not is_secure(tx):
        return None
    if is_hub(tx):
        return hub_summary(home, tx, rounds(home, tx))
    lines = under_way(tx)
    for row in outbox.pending(tx, kind=("update", "shares")):
        if not outbox.is_unmasked(row):
            lines.append(f"round {row.details['round']} waits for bundle {row.id} to leave")
        elif row.state == State.WAITING:
            lines.append(f"update {row.id} {why_unmasked(home, tx)}")
    return lines or ["no update is in a round"]


def hub_summary(home: Home, tx: Transaction, listed: list[dict[str, Any]]) -> list[str]:
    lines = [f"round {each['number']} {each['state']}" for each in listed if each["moves_at"]]
    return (lines or [_idle(home, tx)]) + _too_slow(home, tx)


def under_way(tx: Transaction) -> list[str]:
    """Of a member's updates that have left."""

    def awaited(number: int) -> str:
        answered = tx.latest(schema.outbox, _ENDED_SHOWN, kind="shares")
        return "shares" if any(row.details["round"] == number for row in answered) else "uploads"

    delivered = (row for row in updates.in_rounds(tx) if row.state == State.DELIVERED)
    numbers = {row.id: row.details["round"] for row in delivered}
    return [
        f"update {update} is in round {number}, which waits for other members' {awaited(number)}"
        for update, number in numbers.items()
    ]


def invitation(home: Home, tx: Transaction) -> Descriptor | None:
    """An upload for a round that has closed would be wasted, so an invitation lapses."""
    if (kept := tx.fact("invitation")) is None:
        return None
    descriptor, received, lasts = kept
    is_valid = 0 <= home.clock().since(Instant(*received)) < lasts
    return messages.decode(Descriptor, descriptor) if is_valid else None


def why_unmasked(home: Home, tx: Transaction) -> str:
    if declined := tx.fact("declined"):
        return f"waits to be masked, and {declined}"
    if descriptor := invitation(home, tx):
        return f"waits to be masked for round {descriptor.number} when it can next leave"
    return "waits to be masked when the hub next invites it to a round"


def _too_slow(home: Home, tx: Transaction) -> list[str]:
    slow = filter(rosters.timing(home, tx).is_too_slow, enrolled(tx))
    return [
        f"{tx.get(schema.peers, node_id=member.peer_id).name} is in no round, because it takes "
        "too long to upload; raise aggregation.max_wait to let it in"
        for member in slow
    ]


def rounds(home: Home, tx: Transaction) -> list[dict[str, Any]]:
    """A hub's open rounds, after the last few that ended. Only an open one has `moves_at`."""
    listed = [
        {
            "number": row.id,
            "phase": row.phase,
            "state": f"{row.phase}: {row.note}",
            "moves_at": None,
        }
        for row in reversed(tx.latest(schema.cohorts, _ENDED_SHOWN, phase=cohorts.ENDED))
    ]
    timing = rosters.timing(home, tx)
    for cohort in cohorts.open_cohorts(tx):
        collecting = cohort.row.phase == cohorts.Phase.COLLECTING
        have = cohort.uploads if collecting else cohort.answers
        names = [tx.get(schema.peers, node_id=seat.peer_id).name for seat in cohort.seats]
        missing = [name for place, name in enumerate(names) if place not in have]
        state = (
            f"has {'uploads' if collecting else 'shares'} from {len(have)} of {len(names)} "
            f"members and needs {cohort.threshold}"
        )
        if cohort.can_unmask:
            state += "; it is ready to be unmasked"
        elif missing:
            more = f" and {len(missing) - _NAMES_SHOWN} more" * (len(missing) > _NAMES_SHOWN)
            state += f"; it waits for {', '.join(missing[:_NAMES_SHOWN])}{more}"
        listed.append(
            {
                "number": cohort.row.id,
                "phase": cohort.row.phase,
                "state": state,
                "moves_at": cohort.moves_at(timing),
                "members": names,
                "threshold": cohort.threshold,
                "waits_for": missing,
            }
        )
    return listed


def _idle(home: Home, tx: Transaction) -> str:
    """Why no round is open."""
    if rosters.due_rosters(home, tx):
        return "a round is about to open"
    expected, smallest = rosters.expected(home, tx), tx.fact("secure")
    offered = sum(member.runs_left is not None for member in expected)
    if len(expected) < smallest:
        return f"a round needs {smallest} active members with budget, and there are {len(expected)}"
    needed = protocol.threshold(len(expected))
    return f"a round opens once more members offer an update: {offered} have, of {needed} needed"
