"""Bundles into the outbox and out of the inbox, the same for every carrier."""

from collections.abc import Mapping
from typing import Any, Protocol

from edge_agent.errors import BadInput
from edge_agent.node import keys, messages, sealing
from edge_agent.node.home import Home
from store import outbox, schema
from store.transaction import Row, Transaction
from transport import bundle
from transport.identity import PublicIdentity

KEPT_INBOX = 100_000


class Desk(Protocol):
    """How a role deals with its peers' mail."""

    def accept(self, tx: Transaction, peer: Row, message: messages.Message) -> None:
        """Act on a message, or raise BadInput before changing anything."""

    def prepare(self, tx: Transaction, peer: Row) -> None:
        """Queue what is made only when it can leave, so that it is never out of date."""

    def delivered(self, tx: Transaction, row: Row) -> None: ...


def member(tx: Transaction, node_id: bytes) -> Row | None:
    """An enrolled peer that has not been revoked. Nobody else is ever heard or answered."""
    return tx.find(schema.peers, node_id=node_id, revoked=False)


def identity_of(peer: Row) -> PublicIdentity:
    """Its newest keys."""
    return keys.lineage_of(peer).current


def seal(home: Home, peer: Row, message: messages.Message) -> bytes:
    kind, body = messages.kind_of(message), messages.encode(message)
    return bundle.seal(home.identity, identity_of(peer), kind, body)


def queue(
    home: Home,
    tx: Transaction,
    peer: Row,
    message: messages.Message,
    details: Mapping[str, Any] | None = None,
    base_version: int | None = None,
    sequence: int | None = None,
) -> int:
    kind, body = messages.kind_of(message), messages.encode(message)
    data, sealed_with = sealing.seal(home, tx, peer, kind, body)
    return outbox.add(
        tx,
        home.clock().wall,
        peer.node_id,
        kind,
        bundle.bundle_id(data),
        data,
        details or {},
        base_version,
        sequence,
        body_id=None if kind == "model" else tx.add_blob(body),
        sealing=sealed_with,
    )


def ready(home: Home, tx: Transaction, desk: Desk | None, peer: Row) -> list[Row]:
    """What may leave for a peer, in sending order. With no desk, nothing new is made."""
    sealing.refresh(home, tx, peer)
    if desk:
        desk.prepare(tx, peer)
    waiting = (
        row for row in outbox.pending(tx, peer_id=peer.node_id) if row.state == outbox.State.WAITING
    )
    return [row for row in waiting if sealing.may_leave(home, tx, peer, row)]


def supersede(home: Home, tx: Transaction, peer: Row, kind: str) -> None:
    for row in outbox.pending(tx, peer_id=peer.node_id, kind=kind):
        outbox.settle(tx, home.clock().wall, row, outbox.State.SUPERSEDED, "a newer one was made")


def has_received(tx: Transaction, peer_id: bytes, bundle_id: bytes) -> bool:
    return tx.find(schema.inbox, peer_id=peer_id, bundle_id=bundle_id) is not None


def take_in(home: Home, tx: Transaction, desk: Desk, peer: Row, data: bytes, carrier: str) -> str:
    """Act on a bundle and note it in the inbox, in one transaction, so that it counts once.

    Returns its kind, or nothing if it brought no news.
    """
    bundle_id = bundle.bundle_id(data)
    if has_received(tx, peer.node_id, bundle_id):
        return ""
    kind, body = sealing.unseal(home, tx, peer, data)
    message = messages.decode_kind(kind, body)
    if isinstance(message, messages.Receipt):
        news = [acknowledge(home, tx, desk, peer.node_id, each) for each in message.bundle_ids]
        return kind if any(news) else ""
    desk.accept(tx, peer, message)
    note_arrival(home, tx, peer, data, kind, carrier)
    return kind


def note_arrival(
    home: Home, tx: Transaction, peer: Row, data: bytes, kind: str, carrier: str
) -> None:
    entry = tx.insert(
        schema.inbox,
        peer_id=peer.node_id,
        bundle_id=bundle.bundle_id(data),
        kind=kind,
        carrier=carrier,
        bytes=len(data),
        received_at=home.clock().wall,
    )
    if entry > KEPT_INBOX:
        # Updates and models are numbered too, so a copy older than the inbox is still harmless.
        tx.delete(schema.inbox, id=entry - KEPT_INBOX)


def note_contact(home: Home, tx: Transaction, peer_id: bytes) -> None:
    tx.update(schema.peers, {"node_id": peer_id}, last_contact_at=home.clock().wall)


def acknowledge(home: Home, tx: Transaction, desk: Desk, peer_id: bytes, bundle_id: bytes) -> bool:
    row = tx.find(schema.outbox, bundle_id=bundle_id, peer_id=peer_id)
    if row is None or row.state not in outbox.PENDING:
        return False
    # A peer that already knew the new key has refused it, and a refusal gets a receipt too.
    if sealing.is_signed_by_retired_key(home, tx.get(schema.peers, node_id=peer_id), row):
        return False
    outbox.settle(tx, home.clock().wall, row, outbox.State.DELIVERED, "its receipt came back")
    desk.delivered(tx, row)
    return True


def unexpected(message: messages.Message) -> BadInput:
    return BadInput(f"this node takes no {messages.kind_of(message)} from that peer")
