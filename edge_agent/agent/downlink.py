"""Taking in a model from the hub."""

from edge_agent.codec.lattice import Point
from edge_agent.errors import Failure
from edge_agent.node import keys, mail, versions
from edge_agent.node.enrolment import Charter
from edge_agent.node.home import Home
from edge_agent.node.messages import SHORT_HASH_BYTES, Manifest, Model, Report
from store import fleet, models, schema
from store.transaction import Row, Transaction
from transport.errors import TransportError
from transport.lineage import Lineage

# The hub may start its next delta from any that it has a receipt for.
_RECENT_KEPT = 3


def take_model(home: Home, tx: Transaction, hub: Row, model: Model) -> None:
    newest = models.newest(tx)
    known = tx.find(schema.versions, number=model.number)
    if known is not None and _is_again(tx, hub, known, model):
        return
    if known is not None:
        tx.set_fact("fork", model.number)
        home.log(tx, "fork", f"the hub signed a second version {model.number}; was it restored?")
    if model.number <= newest.number or (built := _build(tx, hub, model)) is None:
        report(home, tx, hub)
        return

    manifest, point, top = built
    if charter := tx.fact("charter"):
        tx.set_fact("charter", Charter(*charter)._replace(signer=top.to_bytes()))
    if model.number == newest.number + 1 and model.parent != newest.digest[:SHORT_HASH_BYTES]:
        home.log(tx, "fork", f"version {model.number} does not follow from the one held here")
    versions.save(tx, home.clock().wall, manifest, point, generation=top.generation)
    models.point(tx, models.Slot.GLOBAL, model.number)
    tx.set_fact("fork", None)
    if model.start is not None:
        # Until a receipt gets through, every later delta starts from here too.
        tx.set_fact("delta_start", model.start)
    models.prune(tx, "weights_id", _delta_starts(tx))
    home.log(tx, "model", f"received version {model.number}")


def signer(tx: Transaction, hub: Row) -> Lineage:
    """Only the top hub signs models, so a relay in between cannot make one up."""
    charter = tx.fact("charter")
    return Lineage.from_bytes(Charter(*charter).signer) if charter else keys.lineage_of(hub)


def report(home: Home, tx: Transaction, hub: Row) -> None:
    """The hub is wrong about what this agent holds. Told, it sends something that fits."""
    mail.supersede(home, tx, hub, "report")
    mail.queue(home, tx, hub, Report(versions.manifest_of(models.newest(tx))))


def _delta_starts(tx: Transaction) -> set[int]:
    """The versions that a delta may start from.

    Never one that is kept only as the deployed or last good model: the records here chose those,
    and a hub could find out which they are by seeing which deltas are taken.
    """
    recent = [version.number for version in tx.latest(schema.versions, _RECENT_KEPT)]
    return {*recent, *fleet.held_versions(tx), tx.fact("delta_start")}


def _is_again(tx: Transaction, hub: Row, known: Row, model: Model) -> bool:
    """Whether this is a version already held, perhaps signed with other keys."""
    if known.signature == model.signature:
        return True
    try:
        top = signer(tx, hub).followed(model.successions or b"")
        versions.verify_old(top, versions.manifest_of(known)._replace(signature=model.signature))
    except TransportError:
        return False
    return True


def _build(tx: Transaction, hub: Row, model: Model) -> tuple[Manifest, Point, Lineage] | None:
    """The model, if it comes out bit for bit as the one that the hub's newest key signed."""
    try:
        if model.start is None:
            point = Point.from_snapshot(versions.layout_of(tx), model.payload)
        elif model.start not in _delta_starts(tx):
            return None
        elif (start := tx.find(schema.versions, number=model.start)) and start.weights_id:
            point = versions.load(tx, start).moved_by(model.payload)
        else:
            return None
        manifest = Manifest(model.number, point.digest(), model.parent, model.signature)
        top = signer(tx, hub).followed(model.successions or b"")
        versions.verify(top.current, manifest)
    except Failure, TransportError:
        return None
    return manifest, point, top
