"""Updates as they arrive: each is buffered once, or refused with a reason."""

from edge_agent.hub import alerts
from edge_agent.node import guest, messages
from edge_agent.node.home import Home
from edge_agent.node.messages import SHORT_HASH_BYTES, Update
from scheduler.clock import Instant
from scheduler.units import DAY
from store import schema
from store.transaction import Row, Transaction

BUFFERED, RELAYED, AWAITED = "buffered", "relayed", "awaited"
_LONGEST_GAP_BY_CALENDAR = 90 * DAY
_FORKED = "its home was restored from a copy or cloned, so its privacy ledger may have gone back"


def take_update(home: Home, tx: Transaction, peer: Row, update: Update) -> Row | None:
    """Returns its row, if it is new and has not been refused."""
    digest, guest_key = guest.digest_of(update), tx.fact("guest_key", b"")
    if guest_key and not update.confined:
        update = guest.confined(update, guest_key)  # Its agent demands nothing, and did not know.
    is_readable = not update.confined or update.confined.key == guest.mark(guest_key)
    nearby = (update.sequence - 1, update.sequence, update.sequence + 1)
    relatives = tx.all(schema.updates, peer_id=peer.node_id, sequence=nearby)
    if earlier := next((each for each in relatives if each.digest == digest), None):
        if earlier.state == AWAITED and is_readable:
            again = {"state": BUFFERED, "told": False, "received": home.clock()}
            tx.update(schema.updates, {"id": earlier.id}, **again, **_stored(tx, update))
            home.log(tx, "update", f"received update {update.sequence} from {peer.name} again")
        return None
    member, now = tx.get(schema.members, peer_id=peer.node_id), home.clock()
    # Only the operator's word at enrolment makes a relay, and says how many agents it counts for.
    relayed = update.relayed if member.speaks_for else None
    update_id = tx.insert(
        schema.updates,
        peer_id=peer.node_id,
        sequence=update.sequence,
        digest=digest,
        parent=update.parent,
        base_version=update.base_version,
        records=update.records,
        received=now,
        **_stored(tx, update),
        state=BUFFERED,
        agents=relayed and min(relayed.agents, member.speaks_for),
    )
    note_report(home, tx, member)
    tx.update(
        schema.members,
        {"peer_id": peer.node_id},
        updates_received=member.updates_received + 1,
        epsilon=max(update.epsilon, member.epsilon or 0.0),
    )
    # The newest is sent first, so an older one may come after it.
    if all(
        other.sequence <= update.sequence
        for other in tx.latest(schema.updates, 8, peer_id=peer.node_id)
    ):
        latest = {"records": update.records, "runs_left": update.runs_left}
        if relayed:
            latest |= {"records": relayed.fleet_records, "agents": relayed.fleet_agents}
        tx.update(schema.members, {"peer_id": peer.node_id}, **latest)
    home.log(tx, "update", f"received update {update.sequence} from {peer.name}")

    row = tx.get(schema.updates, id=update_id)
    if member.alert == _FORKED or any(_contradicts(row, other) for other in relatives):
        if member.alert != _FORKED:
            alerts.add(home, tx, alerts.Kind.FORKED, f"{peer.name}: {_FORKED}", peer.node_id)
        tx.update(schema.members, {"peer_id": peer.node_id}, alert=_FORKED)
        conclude(home, tx, row, "forked", _FORKED)
    elif not _knows_base(tx, update):
        reason = f"it is based on a version {update.base_version} that this hub does not have"
        conclude(home, tx, row, "baseless", reason)
    elif update.records == 0:
        conclude(home, tx, row, "refused", "it claims no records")
    elif not is_readable:
        await_again(home, tx, row)
    return tx.find(schema.updates, id=update_id, state=(BUFFERED, AWAITED))


def note_report(home: Home, tx: Transaction, member: Row) -> None:
    now, then = home.clock(), Instant(*member.last_reported)
    gap = now.since(then)
    if gap - now.surely_since(then) > _LONGEST_GAP_BY_CALENDAR:
        # A wrong date at either end is likelier, and rounds wait for multiples of this gap.
        gap = max(now.surely_since(then), member.usual_gap or 0.0)
    # Two reports in one window must not make an agent seem to report every few seconds.
    gap = max(gap, 0.7 * (member.usual_gap or 0.0))
    usual_gap = None if member.runs_left is None else gap
    tx.update(schema.members, {"peer_id": member.peer_id}, last_reported=now, usual_gap=usual_gap)


def conclude(
    home: Home, tx: Transaction, update: Row, state: str, reason: str = "", **measures: object
) -> None:
    """An update's one way to end."""
    tx.update(
        schema.updates, {"id": update.id}, state=state, reason=reason, blob_id=None, **measures
    )
    tx.drop_blob(update.blob_id)
    if state != "counted":
        name = tx.get(schema.peers, node_id=update.peer_id).name
        home.log(tx, "update", f"update {update.sequence} from {name} {state}: {reason}")


def await_again(home: Home, tx: Transaction, update: Row) -> None:
    """Its guest key is gone. Its agent has kept it, and sends it again on hearing of the next."""
    tx.update(schema.updates, {"id": update.id}, state=AWAITED, blob_id=None, told=True)
    tx.drop_blob(update.blob_id)
    name = tx.get(schema.peers, node_id=update.peer_id).name
    home.log(tx, "update", f"update {update.sequence} from {name} is for an earlier guest key")


def relay(tx: Transaction, update: Row, sum_id: int, **measures: object) -> None:
    """It is in a relay's sum now, and its agent has nothing to be told until that ends."""
    moved = {"state": RELAYED, "sum_id": sum_id, "blob_id": None, "told": True}
    tx.update(schema.updates, {"id": update.id}, **moved, **measures)
    tx.drop_blob(update.blob_id)


def _stored(tx: Transaction, update: Update) -> dict[str, object]:
    blob_id = tx.add_blob(messages.encode(update))
    return {"blob_id": blob_id, "guest_key": update.confined and update.confined.key}


def _contradicts(update: Row, other: Row) -> bool:
    """Whether one agent, with one history, could not have made both."""
    if other.state == "forked":
        return False
    first, second = sorted((update, other), key=lambda each: each.sequence)
    return bool(first.sequence == second.sequence or second.parent not in (first.digest, b""))


def _knows_base(tx: Transaction, update: Update) -> bool:
    base = tx.find(schema.versions, number=update.base_version)
    return base is not None and base.digest[:SHORT_HASH_BYTES] == update.base_digest
