"""Model versions, and the named checkpoints that point at them."""

from collections.abc import Collection
from enum import StrEnum

from store import schema
from store.transaction import Row, Transaction


class Slot(StrEnum):
    DEPLOYED = "deployed"
    GLOBAL = "global"
    TRAINING = "training"
    LAST_GOOD = "last-good"


def version_in(tx: Transaction, slot: Slot) -> Row | None:
    checkpoint = tx.find(schema.checkpoints, name=slot)
    return checkpoint and tx.get(schema.versions, number=checkpoint.version)


def held_in(tx: Transaction, slot: str) -> Row:
    """The version in a slot that must be filled."""
    return tx.get(schema.versions, number=tx.get(schema.checkpoints, name=slot).version)


def newest(tx: Transaction) -> Row:
    """The global version, which every node has once it belongs to a fleet."""
    return held_in(tx, Slot.GLOBAL)


def numbers(tx: Transaction) -> dict[str, int]:
    return {row.name: row.version for row in tx.all(schema.checkpoints)}


def point(tx: Transaction, slot: Slot, number: int, progress: bytes | None = None) -> None:
    """`progress` is how far a run has moved from that version."""
    clear(tx, slot)
    progress_id = None if progress is None else tx.add_blob(progress)
    tx.insert(schema.checkpoints, name=slot, version=number, progress_id=progress_id)


def progress(tx: Transaction) -> bytes | None:
    progress_id = tx.get(schema.checkpoints, name=Slot.TRAINING).progress_id
    return None if progress_id is None else tx.blob(progress_id)


def clear(tx: Transaction, slot: Slot) -> None:
    if checkpoint := tx.find(schema.checkpoints, name=slot):
        tx.delete(schema.checkpoints, name=slot)
        tx.drop_blob(checkpoint.progress_id)


def prune(tx: Transaction, column: str, keep: Collection[int]) -> None:
    """Free one kind of blob in every version that is neither in `keep` nor in a checkpoint.

    The rows stay: their hashes are how a fork is told from a late copy.
    """
    kept = {*keep, *numbers(tx).values()}
    holders = schema.versions.select().where(schema.versions.c[column].is_not(None))
    for row in tx.connection.execute(holders).all():
        if row.number not in kept:
            tx.update(schema.versions, {"number": row.number}, **{column: None})
            tx.drop_blob(getattr(row, column))


def forget_all(tx: Transaction) -> None:
    for slot in Slot:
        clear(tx, slot)
    for column in ("weights_id", "optimiser_id"):
        prune(tx, column, ())
    tx.delete(schema.versions)
