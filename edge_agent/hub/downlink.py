"""What goes down to an agent: one exact delta from the version it holds, and its outcomes."""

from edge_agent.errors import BadInput
from edge_agent.hub import deltas
from edge_agent.hub.intake import AWAITED, BUFFERED
from edge_agent.node import mail, versions
from edge_agent.node.home import Home, is_relay
from edge_agent.node.messages import Manifest, Model, Outcome, Outcomes
from store import models, outbox, schema
from store.transaction import Row, Transaction
from transport.errors import TransportError
from transport.lineage import Lineage


def prepare(home: Home, tx: Transaction, peer: Row) -> None:
    held = tx.get(schema.members, peer_id=peer.node_id).held_version
    newest = models.newest(tx)
    pending = outbox.pending(tx, peer_id=peer.node_id)
    for row in pending:
        # Replacing a transfer in progress would let a slow link never finish one.
        kept = row.begun or row.state == outbox.State.HELD
        if row.kind == "model" and (kept or row.details["version"] == newest.number):
            break
    else:
        mail.supersede(home, tx, peer, "model")
        if held != newest.number:
            _queue_model(home, tx, peer, held, newest)
            return

    carried = {update_id for row in pending for update_id in row.details["updates"]}
    untold = [update for update in _untold(tx, peer) if update.id not in carried]
    # Good news can wait for the next model. Bad news frees the agent to train again.
    if any(update.state != "counted" or held == newest.number for update in untold):
        details = {"updates": [update.id for update in untold]}
        mail.queue(home, tx, peer, Outcomes(list(map(_outcome, untold))), details)


def delivered(tx: Transaction, row: Row) -> None:
    if row.kind == "model":
        tx.update(schema.members, {"peer_id": row.peer_id}, held_version=row.details["version"])
    tx.update(schema.updates, {"id": tuple(row.details["updates"])}, told=True)


def take_report(home: Home, tx: Transaction, peer: Row, held: Manifest) -> None:
    try:
        versions.verify_old(Lineage.of(home.identity), held)
    except TransportError:
        raise BadInput("it reports a version that this hub never signed") from None
    known = tx.find(schema.versions, number=held.number, digest=held.digest)
    # A delta from there has just failed, so that copy is damaged and only a snapshot will do.
    sent = tx.find(schema.outbox, peer_id=peer.node_id, kind="model")
    failed = sent is not None and sent.base_version == held.number
    usable = known is not None and (not failed or held.number == models.newest(tx).number)
    tx.update(
        schema.members, {"peer_id": peer.node_id}, held_version=held.number if usable else None
    )
    mail.supersede(home, tx, peer, "model")
    if known is None:
        tx.set_fact("highest_seen", max(held.number, tx.fact("highest_seen", 0)))
        message = f"{peer.name} holds a version {held.number} that this hub signed and has lost"
        home.log(tx, "fork", f"{message}; it was restored from a copy")


def _queue_model(home: Home, tx: Transaction, peer: Row, held: int | None, newest: Row) -> None:
    start = None if held is None else tx.find(schema.versions, number=held)
    if start is None or start.weights_id is None:
        held, payload = None, tx.blob(newest.weights_id)
    else:
        payload = deltas.between(tx, start, newest)
    untold = _untold(tx, peer)
    outcomes = list(map(_outcome, untold))
    signature, successions = _signature(home, tx, newest, None if held is None else start)
    model = Model(newest.number, newest.parent, signature, held, payload, outcomes, successions)
    details = {"version": newest.number, "updates": [update.id for update in untold]}
    mail.queue(home, tx, peer, model, details, base_version=held)


def _signature(
    home: Home, tx: Transaction, newest: Row, start: Row | None
) -> tuple[bytes, bytes | None]:
    """A version's signature, and the successions that lead to the key that made it."""
    signature, known = newest.signature, start.generation if start else 0
    if is_relay(tx):
        top = Lineage.from_bytes(tx.fact("charter")[0])
        return signature, top.between(known, newest.generation) or None
    own = Lineage.of(home.identity)
    if own.generation:
        signature = versions.signed_anew(home.identity, versions.manifest_of(newest)).signature
    return signature, own.between(known) or None


def _untold(tx: Transaction, peer: Row) -> list[Row]:
    updates = tx.all(schema.updates, peer_id=peer.node_id, told=False)
    return [update for update in updates if update.state not in (BUFFERED, AWAITED)]


def _outcome(update: Row) -> Outcome:
    return Outcome(update.sequence, update.state, update.reason or update.counted_in)
