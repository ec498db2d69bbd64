"""Signed model versions in the store."""

from collections.abc import Iterator
from contextlib import suppress

import cbor2

from edge_agent.codec import tensors
from edge_agent.codec.lattice import Point, checked_chunks
from edge_agent.codec.layout import Layout
from edge_agent.codec.planes import Integers
from edge_agent.errors import BadInput, Failure
from edge_agent.node.messages import Manifest
from store import schema
from store.transaction import Row, Transaction
from transport.identity import Identity, PublicIdentity
from transport.lineage import Lineage

_CONTEXT = b"model"
_UNREADABLE = (BadInput, cbor2.CBORError, TypeError, ValueError)


class Damaged(Failure):
    """A stored version is no longer the one that was signed."""


def layout_of(tx: Transaction) -> Layout:
    return Layout.from_wire(tx.fact("layout"))


def frozen_of(tx: Transaction) -> bytes:
    frozen = tx.blob(tx.fact("frozen_id"))
    if tensors.frozen_digest(frozen) != layout_of(tx).frozen_digest:
        raise Failure("the model's frozen weights are damaged; join again with a new grant")
    return frozen


def set_model(tx: Transaction, layout: Layout, frozen: bytes) -> None:
    tx.drop_blob(tx.fact("frozen_id"))
    tx.set_fact("frozen_id", tx.add_blob(frozen))
    tx.set_fact("layout", layout.to_wire())


def sign(hub: Identity, number: int, point: Point, parent: bytes) -> Manifest:
    return signed_anew(hub, Manifest(number, point.digest(), parent, b""))


def signed_anew(hub: Identity, manifest: Manifest) -> Manifest:
    return manifest._replace(signature=hub.sign(_CONTEXT, _terms(manifest)))


def verify(hub: PublicIdentity, manifest: Manifest) -> None:
    hub.verify(_CONTEXT, _terms(manifest), manifest.signature)


def verify_old(hub: Lineage, manifest: Manifest) -> int:
    """For a version that may be older than the hub's keys. Returns the generation that signed."""
    return hub.generation_that_signed(_CONTEXT, _terms(manifest), manifest.signature)


def _terms(manifest: Manifest) -> bytes:
    return cbor2.dumps(list(manifest[:3]))


def manifest_of(version: Row) -> Manifest:
    return Manifest(version.number, version.digest, version.parent, version.signature)


def save(tx: Transaction, at: float, manifest: Manifest, point: Point, **columns: object) -> None:
    weights_id = tx.add_blob(point.snapshot())
    tx.insert(
        schema.versions, **manifest._asdict(), created_at=at, weights_id=weights_id, **columns
    )


def load(tx: Transaction, version: Row) -> Point:
    """Checked against the signed digest, so that a rotten disk cannot pass for a model."""
    with suppress(*_UNREADABLE):
        point = Point.from_snapshot(layout_of(tx), tx.blob(version.weights_id))
        if point.digest() == version.digest:
            return point
    raise Damaged(f"version {version.number} in the store is damaged")


def chunks(tx: Transaction, version: Row) -> Iterator[Integers]:
    """The same check as `load`, for a daemon that cannot spare the memory."""
    try:
        yield from checked_chunks(layout_of(tx), tx.blob(version.weights_id), version.digest)
    except _UNREADABLE:
        raise Damaged(f"version {version.number} in the store is damaged") from None


def export(tx: Transaction, version: Row) -> bytes:
    point = load(tx, version)
    return tensors.safetensors_file(point.layout, point.weights(), frozen_of(tx), version.number)
