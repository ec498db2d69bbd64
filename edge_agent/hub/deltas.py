"""Deltas between versions, each made once however many agents need it."""

from edge_agent.codec import lattice
from edge_agent.node import versions
from store.transaction import Row, Transaction

KEPT_BYTES = 32_000_000

# By the digests of both ends, so an entry is right for any home and never goes out of date.
_made: dict[tuple[bytes, bytes], bytes] = {}


def between(tx: Transaction, start: Row, end: Row) -> bytes:
    key = start.digest, end.digest
    delta = _made.pop(key, None)
    if delta is None:
        delta = lattice.delta(versions.chunks(tx, start), versions.chunks(tx, end))
        # A hub sends only its newest version, so deltas to any other are finished with.
        for other in [other for other in _made if other[1] != end.digest]:
            del _made[other]
        while _made and sum(map(len, _made.values())) + len(delta) > KEPT_BYTES:
            del _made[next(iter(_made))]
    _made[key] = delta
    return delta
