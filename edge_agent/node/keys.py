"""Rotating this node's keys, following its peers', and erasing keys that nobody needs."""

from functools import lru_cache

from edge_agent.node.home import Home
from scheduler.clock import Instant
from scheduler.units import DAY
from store import schema
from store.transaction import Row, Transaction
from transport import rotation
from transport.identity import PublicIdentity
from transport.lineage import Lineage

# After every peer has left a key, for what they sealed to it before and is still on its way.
KEPT_AFTER_USE = 30 * DAY


def lineage_of(peer: Row) -> Lineage:
    return _stored(peer.public_identity, peer.chain)


def rotate(home: Home) -> None:
    """One file is replaced. What waits in the outbox is sealed again before it leaves."""
    with home.write() as tx:  # Its lock keeps two writers from losing each other's keys.
        home.reload_keys()
        home.save_keys(rotation.rotated(home.identity, home.random_bytes))
        home.log(tx, "keys", f"rotated this node's keys to {home.identity.public.fingerprint}")


def follow(home: Home, tx: Transaction, peer: Row, successions: bytes) -> bool:
    """Whether they were news. Raises TransportError unless they follow from the keys known."""
    known = lineage_of(peer)
    if (longer := known.followed(successions)) == known:
        return False
    adopt(home, tx, peer, longer)
    return True


def adopt(home: Home, tx: Transaction, peer: Row, lineage: Lineage) -> None:
    tx.update(schema.peers, {"node_id": peer.node_id}, chain=lineage.chain)
    _note_change(tx)
    home.log(tx, "keys", f"{peer.name} rotated its keys to {lineage.current.fingerprint}")


def note_followed(tx: Transaction, peer: Row, generation: int) -> None:
    """The peer has used this generation of this node's keys, so it has left the earlier ones."""
    if generation > peer.followed:
        tx.update(schema.peers, {"node_id": peer.node_id}, followed=generation)
        _note_change(tx)


def erase_unneeded(home: Home, tx: Transaction) -> None:
    home.reload_keys()
    if not home.identity.retired_seeds:
        return
    newest, now = Lineage.of(home.identity).generation, home.clock()
    oldest = newest - len(home.identity.retired_seeds)
    needed = min([newest, *(peer.followed for peer in tx.all(schema.peers, revoked=False))])
    noted = tx.fact("keys_left", {})
    left = {generation: noted.get(generation, list(now)) for generation in range(oldest, needed)}
    if left != noted:
        tx.set_fact("keys_left", left)
    if done := [each for each, at in left.items() if now.since(Instant(*at)) >= KEPT_AFTER_USE]:
        home.save_keys(rotation.erased_before(home.identity, max(done) + 1))
        home.log(tx, "keys", f"erased the secret keys up to generation {max(done)}")


def _note_change(tx: Transaction) -> None:
    """A running link then looks its peers' keys up again."""
    tx.set_fact("key_changes", tx.fact("key_changes", 0) + 1)


@lru_cache(maxsize=1024)
def _stored(first: bytes, chain: bytes) -> Lineage:
    """The chain was checked before it was stored."""
    return Lineage(PublicIdentity.from_bytes(first), chain)
