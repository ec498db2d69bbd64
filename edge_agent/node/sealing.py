"""Keeping the outbox sealed with the keys of the moment, and opening mail with any that is kept.

A waiting bundle keeps its body, and a note of the keys that sealed it. Sealed again it has a new
id, so its recipient may get both copies: acting on any message twice must be harmless.
"""

from typing import Any, NamedTuple

from edge_agent.node import keys
from edge_agent.node.home import Home
from store import outbox, schema
from store.transaction import Row, Transaction
from transport import bundle
from transport.errors import TransportError
from transport.identity import Identity, PublicIdentity
from transport.lineage import Lineage
from transport.rotation import openers

# A bundle from before bodies were kept cannot be opened by its sender, so it goes inside a new one.
_WRAPPED = "wrapped"
_NOTED_BYTES = 8


class Sealing(NamedTuple):
    """How the keys begin that a bundle is from and for."""

    sender: bytes
    recipient: bytes


def seal(home: Home, peer: Row, kind: str, body: bytes) -> tuple[bytes, Sealing]:
    wanted = _wanted(home, peer)
    return bundle.seal(home.identity, keys.lineage_of(peer).current, kind, body), wanted


def refresh(home: Home, tx: Transaction, peer: Row) -> None:
    """Seal again whatever waits for the peer under keys that have changed since."""
    for row in tx.all(schema.outbox, state=outbox.State.WAITING, peer_id=peer.node_id):
        if noted(home, peer, row) == _wanted(home, peer):
            continue
        if row.kind == "model":  # It is large, and is made again when it can leave.
            outbox.settle(tx, home.clock().wall, row, outbox.State.SUPERSEDED, "keys were rotated")
        else:
            _seal_again(home, tx, peer, row)


def noted(home: Home, peer: Row, row: Row) -> Sealing:
    if row.sealing is None:
        return Sealing(_mark(home.identity.first), _mark(keys.lineage_of(peer).first))
    return Sealing(*row.sealing)


def is_signed_by_retired_key(home: Home, peer: Row, row: Row) -> bool:
    return noted(home, peer, row).sender != _mark(home.identity.public)


def unseal(home: Home, tx: Transaction, peer: Row, data: bytes) -> tuple[str, bytes]:
    """Only the peer's newest key is honoured."""
    lineage = keys.lineage_of(peer)
    generation, kind, body = open_with_any(home.identity, lineage.current, data)
    keys.note_followed(tx, peer, generation)
    if kind == _WRAPPED:
        _, kind, body = open_with_any(home.identity, lineage.first, body)
    return kind, body


def open_with_any(
    identity: Identity, sender: PublicIdentity, data: bytes
) -> tuple[int, str, bytes]:
    """The generation of this node's keys that a bundle is for, its kind and its body."""
    for generation, opener in openers(identity).items():
        try:
            return generation, *bundle.unseal(opener, sender, data)
        except bundle.UndecryptableError:
            if not Lineage.of(identity).generation:
                raise
    raise TransportError("the bundle is damaged, or is for keys that this node has erased")


def _wanted(home: Home, peer: Row) -> Sealing:
    return Sealing(_mark(home.identity.public), _mark(keys.lineage_of(peer).current))


def _mark(public: PublicIdentity) -> bytes:
    return public.exchange_key[:_NOTED_BYTES]


def _seal_again(home: Home, tx: Transaction, peer: Row, row: Row) -> None:
    columns: dict[str, Any] = {"body_id": row.body_id, "details": row.details}
    if row.body_id is None:
        columns = {"body_id": row.blob_id, "details": row.details | {_WRAPPED: True}}
    kind = _WRAPPED if _WRAPPED in columns["details"] else row.kind
    data, sealing = seal(home, peer, kind, tx.blob(columns["body_id"]))
    columns |= {"bundle_id": bundle.bundle_id(data), "bytes": len(data), "sealing": sealing}
    tx.update(schema.outbox, {"id": row.id}, blob_id=tx.add_blob(data), **columns)
    if row.body_id is not None:
        tx.drop_blob(row.blob_id)
