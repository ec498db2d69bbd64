"""The store, as the link sees it."""

import math
from contextlib import suppress

from edge_agent.errors import BadInput
from edge_agent.node import keys, mail
from edge_agent.node.home import Home
from edge_agent.node.role import Role
from store import outbox, schema
from transport.errors import NewerFormatError, TransportError
from transport.identity import PublicIdentity
from transport.link import Address, Waiting


class StorePost:
    """`changed` holds the peers with whom something has happened that could alter the plans.

    Past the uptime `prepares_until` no new bundle is made, and the peer is added to `put_off`.
    """

    def __init__(self, home: Home, role: Role) -> None:
        self._home = home
        self._role = role
        self.changed: set[bytes] = set()
        self.prepares_until = math.inf
        self.put_off: dict[bytes, None] = {}

    def peer(self, node_id: bytes) -> PublicIdentity | None:
        with self._home.read() as tx:
            peer = mail.member(tx, node_id)
        return peer and mail.identity_of(peer)

    def follow(self, peer_id: bytes, successions: bytes) -> bool:
        # Anyone can send these, so the lock for writing is taken only for news.
        with self._home.read() as tx:
            peer = mail.member(tx, peer_id)
        if peer is None or keys.lineage_of(peer).followed(successions).chain == peer.chain:
            return False
        with self._home.write() as tx, suppress(TransportError):
            keys.follow(self._home, tx, tx.get(schema.peers, node_id=peer_id), successions)
        self.changed.add(peer_id)
        return True

    def followed(self, peer_id: bytes) -> int:
        with self._home.read() as tx:
            return int(tx.get(schema.peers, node_id=peer_id).followed)

    def note_followed(self, peer_id: bytes, generation: int) -> None:
        with self._home.write() as tx:
            keys.note_followed(tx, tx.get(schema.peers, node_id=peer_id), generation)

    def next_bundle(self, peer_id: bytes) -> Waiting | None:
        level = self._home.orders.read().orders.level
        with self._home.write() as tx:
            if (peer := mail.member(tx, peer_id)) is None:
                return None
            has_time = self._home.clock().uptime <= self.prepares_until
            if not has_time:
                self.put_off[peer_id] = None
            ready = mail.ready(self._home, tx, self._role if has_time else None, peer)
            # A one-way push gets no receipt, so anything ahead of the model would stay there.
            for row in sorted(ready, key=lambda row: row.kind != "model"):
                if level.allows(row.kind):
                    return Waiting(row.bundle_id, row.bytes)
        return None

    def read(self, bundle_id: bytes, offset: int, length: int) -> bytes:
        with self._home.read() as tx:
            row = tx.find(schema.outbox, bundle_id=bundle_id, state=outbox.State.WAITING)
            return tx.blob(row.blob_id, min(offset, row.bytes), length) if row else b""

    def began(self, peer_id: bytes, bundle_id: bytes) -> None:
        with self._home.write() as tx:
            tx.update(schema.outbox, {"bundle_id": bundle_id, "begun": False}, begun=True)

    def acknowledged(self, peer_id: bytes, bundle_id: bytes) -> None:
        with self._home.write() as tx:
            if mail.acknowledge(self._home, tx, self._role, peer_id, bundle_id):
                mail.note_contact(self._home, tx, peer_id)
                self.changed.add(peer_id)

    def pushed(self, peer_id: bytes, bundle_id: bytes) -> None:
        with self._home.write() as tx:
            if row := tx.find(schema.outbox, bundle_id=bundle_id):
                self._role.pushed(tx, row)
        self.changed.add(peer_id)

    def has_received(self, peer_id: bytes, bundle_id: bytes) -> bool:
        with self._home.read() as tx:
            return mail.has_received(tx, peer_id, bundle_id)

    def deliver(self, peer_id: bytes, bundle_id: bytes, data: bytes) -> None:
        too_new = None
        with self._home.write() as tx:
            if (peer := mail.member(tx, peer_id)) is None:
                raise TransportError("the sender was revoked during the transfer")
            mail.note_contact(self._home, tx, peer_id)
            try:
                mail.take_in(self._home, tx, self._role, peer, data, "link")
            except (BadInput, TransportError) as fault:
                self._home.log(tx, "refused", f"a bundle from {peer.name}: {fault}")
                if isinstance(fault, NewerFormatError):
                    too_new = fault
                else:
                    # The same bytes would always fail, so the sender gets its receipt and moves on.
                    mail.note_arrival(self._home, tx, peer, data, "refused", "link")
        self.changed.add(peer_id)
        if too_new:
            raise too_new

    def heard(self, peer_id: bytes, address: Address) -> None:
        with self._home.write() as tx:
            now, known = self._home.clock().wall, tx.get(schema.peers, node_id=peer_id).address
            tx.update(schema.peers, {"node_id": peer_id}, address=address, last_contact_at=now)
        if known != list(address):
            self.changed.add(peer_id)

    def known_address(self, peer_id: bytes) -> Address | None:
        with self._home.read() as tx:
            address = tx.get(schema.peers, node_id=peer_id).address
        return (address[0], address[1]) if address else None

    def load_state(self, peer_id: bytes) -> bytes | None:
        with self._home.read() as tx:
            state: bytes | None = tx.get(schema.peers, node_id=peer_id).link_state
        return state

    def save_state(self, peer_id: bytes, state: bytes) -> None:
        with self._home.write() as tx:
            tx.update(schema.peers, {"node_id": peer_id}, link_state=state)
