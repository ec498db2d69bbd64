"""Room on the disk. Training stops while there is still enough to send, receive and deploy."""

import os
from contextlib import suppress

from edge_agent.codec.layout import Layout
from edge_agent.node.home import Home
from scheduler.units import format_size
from store.files import erase_abandoned
from store.transaction import Transaction
lazy from store import features

RESERVE_BYTES = 16_000_000
# A checkpoint, an update and its residual, a model coming down, and the journal's copy of each.
_BYTES_PER_PARAMETER = 64


def free_bytes(home: Home) -> int:
    status = os.statvfs(home.paths.folder)
    return status.f_bavail * status.f_frsize


def reserve(home: Home, tx: Transaction) -> int:
    """The free bytes that training needs."""
    needed = RESERVE_BYTES
    if layout := tx.fact("layout"):
        needed += _BYTES_PER_PARAMETER * Layout.from_wire(layout).parameters
    with suppress(FileNotFoundError):  # The next is written beside it, frozen weights and all.
        needed += home.paths.deployed.stat().st_size
    return needed


def shortage(home: Home, tx: Transaction) -> str | None:
    """Why training must wait, as words that complete "Training ..."."""
    if free_bytes(home) >= (needed := reserve(home, tx)):
        return None
    return f"is paused until the disk has {format_size(needed)} free"


def make_room(home: Home, needed: int) -> bool:
    """Whether that much is free, if need be without the features, which can be computed again."""
    if free_bytes(home) < needed:
        features.erase_all(home.paths.records)
    return free_bytes(home) >= needed


def sweep(home: Home) -> None:
    for folder in (home.paths.folder, *home.paths.subfolders):
        erase_abandoned(folder)
