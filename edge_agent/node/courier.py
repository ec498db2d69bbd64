"""Carrying bundles on removable media. Nothing is transmitted, so EMCON does not apply."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from edge_agent.errors import BadInput
from edge_agent.node import keys, mail
from edge_agent.node.home import Home
from edge_agent.node.mail import Desk
from edge_agent.node.messages import Receipt
from store import schema
from store.files import SHARED, make_folder, write_atomically
from store.transaction import Row, Transaction
from transport import bundle, courier
from transport.channel import herald, read_herald
from transport.errors import TransportError
from transport.lineage import LONGEST_LINEAGE_BYTES, Lineage

_RECEIPTS_REPEATED = 256
_EXPORTED = "a courier has a copy"
_KEY_CHANGE = "key change"


@dataclass
class Tally:
    kinds: Counter[str] = field(default_factory=Counter)
    seen_before: int = 0
    faults: list[str] = field(default_factory=list)


def export(home: Home, desk: Desk, media: Path) -> Tally:
    """Copy what waits. It stays in the outbox until its receipt, so a stick may be lost."""
    home.database.check()
    own_id, tally, written = home.identity.public.node_id, Tally(), set()

    def write(recipient_id: bytes, name: str, kind: str, data: bytes) -> None:
        path = courier.place(media, own_id, recipient_id, name)
        make_folder(path.parent, durable=home.durable)
        write_atomically(path, data, mode=SHARED, durable=home.durable)
        written.add(path)
        tally.kinds[kind] += 1

    with home.write() as tx:
        keys.erase_unneeded(home, tx)
        peers = tx.all(schema.peers, revoked=False)
    own = Lineage.of(home.identity)
    media.mkdir(exist_ok=True)
    for peer in peers:
        with home.write() as tx:
            rows = mail.ready(home, tx, desk, peer)
            bundles = [(row, tx.blob(row.blob_id)) for row in rows]
            tx.update(schema.outbox, {"id": tuple(row.id for row in rows)}, reason=_EXPORTED)
            received = tx.latest(schema.inbox, _RECEIPTS_REPEATED, peer_id=peer.node_id)
        if own.chain:
            # Named to be read first. It is always whole, for a peer restored from a backup.
            write(peer.node_id, "0-keys", _KEY_CHANGE, herald(own_id, own.chain))
            tally.kinds -= Counter({_KEY_CHANGE: int(peer.followed >= own.generation)})
        for row, data in bundles:
            write(peer.node_id, f"{row.id:08}", row.kind, data)
        if received:
            receipt = Receipt([entry.bundle_id for entry in received])
            write(peer.node_id, "receipt", "receipt", mail.seal(home, peer, receipt))
    for path in set(courier.left_by(media, own_id)) - written:
        path.unlink()
    with home.write() as tx:
        home.log(tx, "courier", f"wrote {tally.kinds.total()} bundles to {media}")
    return tally


def take_in(home: Home, desk: Desk, media: Path) -> Tally:
    """Never writes to the media. A bad file is named, and the others are still read."""
    if not media.is_dir():
        raise BadInput(f"there is no folder {media}; is the stick mounted?")
    tally = Tally()
    for path in courier.addressed_to(media, home.identity.public.node_id):
        try:
            kind = _take_file(home, desk, path)
        except (BadInput, TransportError, OSError) as fault:
            tally.faults.append(f"{path.name}: {fault}")
            continue
        if kind:
            tally.kinds[kind] += 1
        else:
            tally.seen_before += 1
    with home.write() as tx:
        home.log(tx, "courier", f"took in {tally.kinds.total()} bundles from {media}")
    return tally


def _take_file(home: Home, desk: Desk, path: Path) -> str:
    """A stranger's file costs only its header, however large it is."""
    is_keys = path.stem.endswith("-keys")
    if path.stat().st_size > (LONGEST_LINEAGE_BYTES if is_keys else bundle.MAX_BUNDLE_BYTES):
        raise BadInput("it is too large to be a bundle")
    with path.open("rb") as file:
        header = file.read(bundle.HEADER_BYTES)
        sender_id = ((is_keys and read_herald(header)) or bundle.addressing(header))[0]
        with home.read() as tx:
            _sender(tx, sender_id)
        file.seek(0)
        data = file.read()
    with home.write() as tx:
        peer = _sender(tx, sender_id)
        if is_keys and (heralded := read_herald(data)):
            return _KEY_CHANGE if keys.follow(home, tx, peer, heralded[1]) else ""
        if kind := mail.take_in(home, tx, desk, peer, data, "courier"):
            mail.note_contact(home, tx, peer.node_id)
        return kind


def _sender(tx: Transaction, node_id: bytes) -> Row:
    if (peer := mail.member(tx, node_id)) is None:
        raise BadInput("its sender is not enrolled here, or was revoked")
    return peer
