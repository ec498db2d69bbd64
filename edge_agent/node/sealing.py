"""Keeping the outbox sealed with the keys of the moment, and opening mail with any that is kept.

A waiting bundle keeps its body, and a note of the keys that sealed it. Sealed again it has a new
id, so its recipient may get both copies: acting on any message twice must be harmless.
"""

from typing import Any, NamedTuple

from edge_agent.node import demand, guest, keys, messages
from edge_agent.node.home import Home
from edge_agent.node.messages import Evidence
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
_WITHHELD = b"withheld"
_TOO_OLD = "attestation is demanded, and an earlier release sealed it without; drop it"


class Sealing(NamedTuple):
    """How the keys begin that a bundle is from and for, and that an update's values are for."""

    sender: bytes
    recipient: bytes
    guest: bytes = b""


def seal(home: Home, tx: Transaction, peer: Row, kind: str, body: bytes) -> tuple[bytes, Sealing]:
    """An update that may not leave is sealed to this node itself, so no slip can expose it."""
    recipient, verdict = keys.lineage_of(peer).current, _verdict(home, tx, kind)
    if verdict.fault:
        recipient = home.identity.public
    elif verdict.key:
        body = messages.encode(guest.confined(messages.decode(messages.Update, body), verdict.key))
    return bundle.seal(home.identity, recipient, kind, body), _sealing(home, peer, verdict)


def obstacle(home: Home, tx: Transaction, row: Row) -> str | None:
    """Why attestation keeps a waiting bundle here, as a clause."""
    if row.kind == "update" and _is_opaque(row) and demand.demanded(home, tx):
        return _TOO_OLD
    return _verdict(home, tx, row.kind).fault


def may_leave(home: Home, tx: Transaction, peer: Row, row: Row) -> bool:
    is_sealed = not outbox.is_unmasked(row) and _is_current(home, tx, peer, row)
    return is_sealed and not obstacle(home, tx, row)


def refresh(home: Home, tx: Transaction, peer: Row) -> None:
    """Seal again whatever waits for the peer under keys that have changed since."""
    for row in tx.all(schema.outbox, state=outbox.State.WAITING, peer_id=peer.node_id):
        if outbox.is_unmasked(row) or _is_current(home, tx, peer, row):
            continue
        if row.kind == "model":  # It is large, and is made again when it can leave.
            outbox.settle(tx, home.clock().wall, row, outbox.State.SUPERSEDED, "keys were rotated")
        else:
            seal_again(home, tx, peer, row)


def noted(home: Home, peer: Row, row: Row) -> Sealing:
    if row.sealing is None:
        return Sealing(_mark(home.identity.first), _mark(keys.lineage_of(peer).first))
    return Sealing(*row.sealing)


def is_signed_by_retired_key(home: Home, peer: Row, row: Row) -> bool:
    return noted(home, peer, row).sender != _mark(home.identity.public)


def missed_guest_key(home: Home, peer: Row, row: Row, evidence: Evidence) -> bool:
    """Whether an update could be sealed as this evidence says, and was not."""
    return not _is_opaque(row) and noted(home, peer, row).guest != _guest_mark(evidence)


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


def _verdict(home: Home, tx: Transaction, kind: str) -> demand.Verdict:
    return demand.verdict(home, tx) if kind == "update" else demand.Verdict()


def _sealing(home: Home, peer: Row, verdict: demand.Verdict) -> Sealing:
    inner = _WITHHELD if verdict.fault else _guest_mark(verdict.evidence)
    return Sealing(_mark(home.identity.public), _mark(keys.lineage_of(peer).current), inner)


def _guest_mark(evidence: Evidence | None) -> bytes:
    """Each end of attestation has its own, since the hub seals plain updates to its key itself."""
    if evidence is None:
        return b""
    return guest.mark(evidence.key) or str(evidence.serial).encode()


def _is_current(home: Home, tx: Transaction, peer: Row, row: Row) -> bool:
    verdict = _verdict(home, tx, _WRAPPED if _is_opaque(row) else row.kind)
    return noted(home, peer, row) == _sealing(home, peer, verdict)


def _is_opaque(row: Row) -> bool:
    return (row.body_id is None and row.plain_id is None) or _WRAPPED in row.details


def _mark(public: PublicIdentity) -> bytes:
    return public.exchange_key[:_NOTED_BYTES]


def seal_again(home: Home, tx: Transaction, peer: Row, row: Row) -> None:
    columns: dict[str, Any] = {"body_id": row.body_id, "details": row.details}
    if row.body_id is None:
        columns = {"body_id": row.blob_id, "details": row.details | {_WRAPPED: True}}
    kind = _WRAPPED if _WRAPPED in columns["details"] else row.kind
    data, sealing = seal(home, tx, peer, kind, tx.blob(columns["body_id"]))
    columns |= {"bundle_id": bundle.bundle_id(data), "bytes": len(data), "sealing": sealing}
    tx.update(schema.outbox, {"id": row.id}, blob_id=tx.add_blob(data), **columns)
    if row.body_id is not None:
        tx.drop_blob(row.blob_id)
