"""What each secure round waits for, in words. It imports late, so that `status` starts quickly."""

from typing import Any

from edge_agent.node.home import Home, is_hub, is_secure
from store import outbox, schema
from store.outbox import State
from store.transaction import Row, Transaction

_ENDED_SHOWN, _NAMES_SHOWN = 3, 6


def summary(home: Home, tx: Transaction) -> list[str] | None:
    """A sentence for each round that concerns this node; None unless its fleet is secure."""
    if not is_secure(tx):
        return None
    if is_hub(tx):
        unfinished = [each for each in rounds(home, tx) if each["moves_at"]]
        return [f"round {each['number']} {each['state']}" for each in unfinished] or [
            idle(home, tx)
        ]
    states = (*outbox.PENDING, State.DELIVERED)
    recent = reversed(tx.latest(schema.outbox, _NAMES_SHOWN, kind="update", state=states))
    lines = [_of_update(tx, row) for row in recent]
    for row in outbox.pending(tx, kind="shares"):
        lines.append(f"round {row.details['round']} waits for this agent's shares to leave")
    return lines or ["no update is in a round"]


def why_unmasked(tx: Transaction) -> str:
    if declined := tx.fact("declined"):
        return f"waits to be masked, and {declined}"
    return "waits to be masked when the hub next invites it to a round"


def rounds(home: Home, tx: Transaction) -> list[dict[str, Any]]:
    """A hub's open rounds, after the last few that ended. Only an open one has `moves_at`."""
    from edge_agent.secure import cohorts, rosters

    ended = cohorts.Phase.COUNTED, cohorts.Phase.FAILED
    listed = [
        {
            "number": row.id,
            "phase": row.phase,
            "state": f"{row.phase}: {row.note}",
            "moves_at": None,
        }
        for row in reversed(tx.latest(schema.cohorts, _ENDED_SHOWN, phase=ended))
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
        if missing:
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


def idle(home: Home, tx: Transaction) -> str:
    """Why no round is open."""
    from edge_agent.secure import protocol, rosters

    if rosters.due_rosters(home, tx):
        return "a round is about to open"
    expected, smallest = rosters.expected(home, tx), tx.fact("secure")
    offered = sum(member.runs_left is not None for member in expected)
    if len(expected) < smallest:
        return f"a round needs {smallest} active members with budget, and there are {len(expected)}"
    needed = protocol.threshold(len(expected))
    return f"a round opens once more members offer an update: {offered} have, of {needed} needed"


def _of_update(tx: Transaction, row: Row) -> str:
    if row.sequence is None:
        return f"update {row.id} {why_unmasked(tx)}"
    awaited = "the other members" if row.state == State.DELIVERED else "it to leave"
    return f"update {row.id} is masked for round {row.details['round']}, which waits for {awaited}"
