"""Founding a fleet, and letting agents in and out of it."""

import ipaddress
import socket
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from edge_agent import rates
from edge_agent.codec.lattice import Point, choose_steps
from edge_agent.codec.layout import Layout
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput, Refused
from edge_agent.hub import attested, intake, policy
from edge_agent.hub.publishing import Optimiser, publish
from edge_agent.node import enrolment, keys, mail, versions
from edge_agent.node.home import Home, is_secure, require_hub
from edge_agent.settings import resolve
from store import models, outbox, records, schema
from store.files import SHARED, make_folder, write_atomically
from store.transaction import Row, Transaction
from transport.errors import TransportError
from transport.identity import PUBLIC_BYTES, Identity
from transport.lineage import Lineage
from transport.udp import is_literal, join_address, split_address

USUAL_LISTEN = "0.0.0.0:4720"
NO_SECURE_RELAYS = "a relay sees its agents' updates, so a secure fleet can have none"


def found(
    home: Home,
    own_settings: Mapping[str, Any],
    model: tuple[Layout, Floats, bytes],
    facts: Mapping[str, Any],
    authority_file: Path | None = None,
    holdout: Iterable[bytes] | None = None,
) -> None:
    """`holdout` is the records for the file that the fact of that name gives."""
    layout, weights, frozen = model
    # An installer may have left settings here, such as the command that works the firewall.
    earlier = home.own_settings()
    own_settings = earlier | {
        name: earlier.get(name, {}) | values for name, values in own_settings.items()
    }
    settings = resolve(own_settings, None, "the settings")
    if settings.aggregation.secure and (
        authority_file is None
        or authority_file.resolve().is_relative_to(home.paths.folder.resolve())
    ):
        raise BadInput(
            "a secure hub must not hold the enrolment key, or it could invent members; "
            "name a file outside its home with --authority"
        )
    round_change = settings.codec.downlink_step * rates.planned_noise(settings, layout.parameters)
    point = Point.nearest(layout, choose_steps(layout, weights, round_change), weights)
    if authority_file and not authority_file.parent.is_dir():
        raise BadInput(f"there is no folder {authority_file.parent} to keep the enrolment key in")
    reused = authority_file and authority_file.exists()
    authority = _load_key(authority_file) if authority_file and reused else None

    with home.founding("hub", "hub") as tx:
        if authority is None:
            authority = Identity.generate(home.random_bytes)
            write_atomically(authority_file or home.paths.authority, authority.to_bytes())
        home.save_settings(own_settings)
        if holdout is not None:
            path = home.paths.records / facts["holdout"]["file"]
            records.write_records(path, holdout, durable=home.durable)
        pinned = {"authority": authority.public.to_bytes(), "secure": settings.aggregation.secrecy}
        for key, value in {**facts, **pinned}.items():
            tx.set_fact(key, value)
        versions.set_model(tx, layout, frozen)
        publish(home, tx, point, Optimiser.at_rest(weights), 0.0, "the recipe's first weights")


def enrol(
    home: Home,
    requests: Sequence[Path],
    folder: Path,
    authority_file: Path | None = None,
    speaks_for: int | None = None,
) -> list[dict[str, Any]]:
    """All of the requests, or none. `speaks_for` is the most agents that a relay may count for."""
    asking = dict.fromkeys(enrolment.read_request(path) for path in requests)
    names_of: dict[bytes, str] = {}
    if speaks_for is not None and not any(request.relay for request in asking):
        raise BadInput("--speaks-for is for relays, and none of these requests is from a hub")
    for name, lineage, _ in asking:
        if (other := names_of.setdefault(lineage.first.node_id, name)) != name:
            raise BadInput(f"{other} and {name} have the same keys; each needs a home of its own")
    with home.write() as tx:
        require_hub(tx)
        if is_secure(tx) and any(request.relay for request in asking):
            raise Refused(NO_SECURE_RELAYS)
        authority = _authority(home, tx, authority_file)
        if attested.is_attested(home, tx) and any(request.relay for request in asking):
            raise Refused(f"{attested.NO_RELAYS} an attested hub; enrol its agents here instead")
        below = (p for p in tx.all(schema.peers, revoked=False) if p.node_id != tx.fact("hub_id"))
        owners = {peer.name.casefold(): peer.node_id for peer in below}
        admitted = []
        for name, lineage, relay in asking:
            agent = mail.identity_of(_admit(home, tx, name, lineage, owners))
            admitted.append((name, agent, relay))
            if relay:
                before = tx.get(schema.members, peer_id=agent.node_id).speaks_for
                most = speaks_for or before or 1
                tx.update(schema.members, {"peer_id": agent.node_id}, speaks_for=most)
            if is_secure(tx):
                hub_id = home.identity.public.node_id
                voucher = enrolment.make_voucher(authority, hub_id, name, lineage.first)
                tx.update(schema.members, {"peer_id": agent.node_id}, voucher=voucher)
        make_folder(folder, durable=home.durable)
        grant = _grant(home, tx)
    granted = []
    for name, agent, relay in admitted:
        with home.read() as tx:
            member = tx.get(schema.members, peer_id=agent.node_id)
            heard = [update.sequence for update in tx.all(schema.updates, peer_id=agent.node_id)]
        own = grant._replace(name=name, last_sequence=max(heard, default=0))
        if relay and own.charter is None:
            own = own._replace(charter=enrolment.make_charter(home.identity, own.policy))
        path = folder / f"{name}.grant"
        data = enrolment.make_grant(authority, agent, own)
        write_atomically(path, data, mode=SHARED, durable=home.durable)
        fields = {"name": name, "fingerprint": agent.fingerprint, "grant": str(path)}
        granted.append(fields | {"speaks_for": member.speaks_for})
    return granted


def named(tx: Transaction, name: str) -> Row:
    require_hub(tx)
    for peer in tx.all(schema.peers, revoked=False):
        if peer.name.casefold() == name.casefold() and peer.node_id != tx.fact("hub_id"):
            return peer
    raise BadInput(f"no agent named {name!r} is enrolled; `edge-agent hub status` lists them")


def revoke(home: Home, name: str) -> int:
    """Returns how many of its updates were waiting, and will now never count."""
    with home.write() as tx:
        peer = named(tx, name)
        tx.update(schema.peers, {"node_id": peer.node_id}, revoked=True)
        waiting = tx.all(schema.updates, state=intake.BUFFERED, peer_id=peer.node_id)
        for update in waiting:
            intake.conclude(home, tx, update, "refused", "its agent was revoked")
        for row in outbox.pending(tx, peer_id=peer.node_id):
            outbox.settle(tx, home.clock().wall, row, outbox.State.DROPPED, "its agent was revoked")
        home.log(tx, "revoke", f"revoked {peer.name}")
    return len(waiting)


def _admit(
    home: Home, tx: Transaction, name: str, lineage: Lineage, owners: dict[str, bytes]
) -> Row:
    """`owners` holds the agent that has each name in use, and is kept up to date."""
    agent, above = lineage.first, {home.identity.public.node_id, tx.fact("hub_id")}
    if agent.node_id in above or agent.to_bytes() == tx.fact("charter", [b""])[0][:PUBLIC_BYTES]:
        raise BadInput(f"{name} is this hub or one above it, so updates would go round in a circle")
    known = tx.find(schema.peers, node_id=agent.node_id)
    if known and known.revoked:
        raise BadInput(f"{name}'s keys were revoked; on that agent, run `init --new-keys`")
    if known:
        try:
            keys.follow(home, tx, known, lineage.chain)
        except TransportError as fault:
            remedy = f"run `hub revoke {known.name}` here, and `init --new-keys` there"
            raise BadInput(f"{name}'s {fault}; {remedy}") from None
        owners.pop(known.name.casefold(), None)
    if owners.setdefault(name.casefold(), agent.node_id) != agent.node_id:
        raise BadInput(
            f"the name {name} belongs to an agent with other keys; choose another name, "
            f"or first run `edge-agent hub revoke {name}`"
        )
    if tx.find(schema.members, peer_id=agent.node_id):
        tx.update(schema.peers, {"node_id": agent.node_id}, name=name)
        afresh = dict.fromkeys(("suspicion", "distrusted_at", "evidence_serial"))
        tx.update(schema.members, {"peer_id": agent.node_id}, alert="", **afresh)
    else:
        tx.insert(
            schema.peers,
            node_id=agent.node_id,
            name=name,
            public_identity=agent.to_bytes(),
            chain=lineage.chain,
            followed=Lineage.of(home.identity).generation,
        )
        held, now = models.newest(tx).number, home.clock()
        tx.insert(
            schema.members,
            peer_id=agent.node_id,
            held_version=held,
            last_reported=now,
            policy_serial=policy.current(home, tx).serial,
        )
    home.log(tx, "enrol", f"enrolled {name}, {lineage.current.fingerprint}")
    return tx.get(schema.peers, node_id=agent.node_id)


def _grant(home: Home, tx: Transaction) -> enrolment.Grant:
    settings, newest = home.settings(tx), models.newest(tx)
    host, port = split_address(settings.link.listen or USUAL_LISTEN)
    if is_literal(host) and ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return enrolment.Grant(
        name="",
        hub=Lineage.of(home.identity).to_bytes(),
        address=settings.link.hub or join_address((host, port)),
        policy=policy.current(home, tx),
        layout=tx.fact("layout"),
        classes=tx.fact("classes"),
        columns=tx.fact("columns"),
        frozen=versions.frozen_of(tx),
        manifest=versions.manifest_of(newest),
        snapshot=tx.blob(newest.weights_id),
        last_sequence=0,
        secrecy=tx.fact("secure") and enrolment.Secrecy(tx.fact("secure")),
        charter=tx.fact("charter") and enrolment.Charter(*tx.fact("charter")),
        attestation=policy.demand(home, tx),
    )


def _authority(home: Home, tx: Transaction, given: Path | None) -> Identity:
    if given is None and not home.paths.authority.exists():
        raise BadInput("this hub's enrolment key is kept elsewhere; name it with --authority")
    authority = _load_key(given or home.paths.authority)
    if authority.public.to_bytes() != tx.fact("authority"):
        raise BadInput(f"{given} is not this hub's enrolment key")
    return authority


def _load_key(path: Path) -> Identity:
    try:
        return Identity.from_bytes(path.read_bytes())
    except (OSError, TransportError) as error:
        raise BadInput(f"{path} cannot be read as an enrolment key: {error}") from None
