"""The two files of enrolment: an agent's request, and the grant that answers it."""

import hashlib
import math
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from edge_agent.codec import cbor
from edge_agent.codec.layout import Layout
from edge_agent.codec.tensors import frozen_digest
from edge_agent.errors import BadInput
from edge_agent.node.messages import (
    FAIL_FAST,
    Keys,
    Manifest,
    Policy,
    Positive,
    Seat,
    Short,
    Whole,
    decode,
    encode,
)
from edge_agent.node.sealing import open_with_any
from edge_agent.readers.text import open_bytes
from edge_agent.settings import FLEET_SECTIONS, SMALLEST_COHORT, resolve
from edge_agent.tiers import Tier
from transport import bundle
from transport.errors import TransportError
from transport.identity import PUBLIC_BYTES, Identity, PublicIdentity
from transport.lineage import LONGEST_LINEAGE_BYTES, Lineage

_FORMAT = 1
_LARGEST_REQUEST = 4096 + LONGEST_LINEAGE_BYTES
_LARGEST_GRANT = _LARGEST_REQUEST + bundle.MAX_BUNDLE_BYTES
_MOST_GRANT_ITEMS = 2_000_000  # It names every tensor, class and column.
_BEGINNING = re.compile(rb"..edge-agent ", re.DOTALL)  # two CBOR heads, and then the kind
_READ_AT_ONCE = 1 << 20
_RELAY_MARK = b" relay"
_CHARTER_CONTEXT = b"charter"
_VOUCHER_CONTEXT = b"roster"
_WHO_BYTES = 8
_NAME = re.compile(r"[^\W_][\w.-]{0,39}")

_Names = Annotated[list[str], FAIL_FAST]
_Shape = Annotated[list[Whole], Field(max_length=64)]
_Dtype = Annotated[str, Field(pattern=r"^(bool|b?float(16|32|64)|u?int(8|16|32|64))$")]
_Entries = Annotated[list[tuple[str, _Shape, _Dtype, bool, str | None]], FAIL_FAST]


class Signed(NamedTuple):
    """The outside of both files. A request is signed by its agent, a grant by the enrolment key.

    Here, in a charter and in a grant, a node's keys are given as its whole lineage.
    """

    kind: Literal["edge-agent request", "edge-agent grant"]
    format: Whole
    signer: Keys
    content: bytes
    signature: Short


class Request(NamedTuple):
    name: str
    lineage: Lineage
    relay: bool


class Charter(NamedTuple):
    """What the top hub pins for everyone below its relays: its keys, and the privacy ceilings."""

    signer: Keys
    delta: Positive
    ceilings: dict[str, Positive]
    signature: Short


class Secrecy(NamedTuple):
    """Updates leave only masked, among at least this many members."""

    smallest_cohort: Annotated[Whole, Field(ge=SMALLEST_COHORT)]


class Grant(NamedTuple):
    """Only a grant to a relay, or from one, has a charter."""

    name: str
    hub: Keys
    address: str
    policy: Policy
    layout: tuple[_Entries, Short]
    classes: _Names | None
    columns: _Names | None
    frozen: bytes
    manifest: Manifest
    snapshot: bytes
    last_sequence: Whole
    charter: Charter | None = None
    attestation: dict[str, Any] | None = None
    secrecy: Secrecy | None = None


def check_name(name: str) -> str:
    """A name becomes a file name and a table cell, so it is kept plain."""
    if not _NAME.fullmatch(name):
        raise BadInput(
            f"{name[:80]!r} cannot be a name: use up to 40 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit"
        )
    return name


def check_request(home_folder: Path, name: str, request: Path) -> None:
    """Before anything changes, so that no keys are made whose request cannot be written."""
    check_name(name)
    if not request.parent.is_dir() and request.parent != home_folder:
        raise BadInput(f"there is no folder {request.parent} to write the request in")
    if request.parent.is_dir() and not os.access(request.parent, os.W_OK):
        raise BadInput(f"the request cannot be written in {request.parent}")
    if request.is_dir():
        raise BadInput(f"{request} is a folder; name a file for the request")


def make_request(identity: Identity, name: str, *, relay: bool = False) -> bytes:
    return _signed(identity, "edge-agent request", name.encode() + _RELAY_MARK * relay)


def read_request(path: Path) -> Request:
    signer, content = _read(path, "request", _LARGEST_REQUEST)
    name = content.removesuffix(_RELAY_MARK).decode(errors="replace")
    return Request(check_name(name), signer, content.endswith(_RELAY_MARK))


def make_charter(top: Identity, policy: Policy) -> Charter:
    terms = policy.settings["privacy"]["delta"], policy.settings["privacy"]["ceilings"]
    return Charter(Lineage.of(top).to_bytes(), *terms, top.sign(_CHARTER_CONTEXT, encode(terms)))


def signer_of(grant: Grant) -> Lineage:
    """The hub that signs this fleet's models, if the grant keeps within what that hub pinned."""
    if (charter := grant.charter) is None:
        return Lineage.from_bytes(grant.hub)
    try:
        top, terms = Lineage.from_bytes(charter.signer), encode((charter.delta, charter.ceilings))
        top.generation_that_signed(_CHARTER_CONTEXT, terms, charter.signature)
    except TransportError:
        raise BadInput("the top hub did not sign the privacy ceilings in this grant") from None
    privacy = grant.policy.settings["privacy"]
    looser = (privacy["ceilings"].get(t, math.inf) > charter.ceilings.get(t, 0) for t in Tier)
    if privacy["delta"] > charter.delta or any(looser):
        raise BadInput("this grant's privacy ceilings are looser than the top hub's")
    return top


def make_voucher(authority: Identity, hub_id: bytes, name: str, member: PublicIdentity) -> bytes:
    """For its first keys at this hub. A hash of its name ties these to any that replace them."""
    who = hashlib.sha256(hub_id + name.casefold().encode()).digest()[:_WHO_BYTES]
    return who + authority.sign(_VOUCHER_CONTEXT, hub_id + who + member.to_bytes())


def vouched_name(authority: PublicIdentity, hub_id: bytes, seat: Seat) -> bytes:
    who, signature = seat.voucher[:_WHO_BYTES], seat.voucher[_WHO_BYTES:]
    try:
        authority.verify(_VOUCHER_CONTEXT, hub_id + who + seat.lineage[:PUBLIC_BYTES], signature)
    except TransportError:
        raise BadInput("its roster has keys that the enrolment key does not vouch for") from None
    return who


def make_grant(authority: Identity, agent: PublicIdentity, grant: Grant) -> bytes:
    sealed = bundle.seal(authority, agent, "grant", encode(grant))
    return _signed(authority, "edge-agent grant", sealed)


def read_grant(path: Path, identity: Identity) -> tuple[PublicIdentity, Grant]:
    """The enrolment key that signed it, and what it says."""
    authority, sealed = _read(path, "grant", _LARGEST_GRANT)
    if bundle.addressing(sealed)[1] != identity.public.node_id:
        raise BadInput(f"{path} is a grant for another agent, or for keys that this one replaced")
    body = open_with_any(identity, authority.current, sealed)[2]
    try:
        grant = decode(Grant, body, _MOST_GRANT_ITEMS)
        _check_grant(grant)
    except BadInput as fault:
        raise BadInput(f"{path} cannot be used: {fault}") from None
    return authority.current, grant


def _check_grant(grant: Grant) -> None:
    """Anyone can sign a grant, and the fingerprints are compared only after it is read."""
    check_name(grant.name)
    settings, layout = grant.policy.settings, Layout.from_wire(grant.layout)
    match settings.get("privacy"):
        case {"delta": float(), "ceilings": dict(ceilings)} if (
            settings.keys() >= set(FLEET_SECTIONS)
            and all(isinstance(ceilings.get(tier), int | float) for tier in Tier)
            and len(ceilings) == len(Tier)
        ):
            resolve({}, settings, "its settings")
        case _:
            raise BadInput("it lacks some of the fleet's settings or privacy ceilings")
    frozen = len(grant.frozen), frozen_digest(grant.frozen)
    if frozen != (layout.frozen_bytes, layout.frozen_digest):
        raise BadInput("its frozen weights are not those of its model")


def _signed(signer: Identity, kind: Any, content: bytes) -> bytes:
    signature = signer.sign(kind.encode(), content)
    return encode(Signed(kind, _FORMAT, Lineage.of(signer).to_bytes(), content, signature))


def _read(path: Path, kind: str, largest: int) -> tuple[Lineage, bytes]:
    damaged = BadInput(f"{path} is damaged, or is not a {kind}")
    data = _content(path, largest)
    try:
        signed = decode(Signed, data)
    except BadInput:
        _require_known_format(path, _format_of(data))
        raise damaged from None
    _require_known_format(path, signed.format)
    if signed.kind != f"edge-agent {kind}":
        raise BadInput(f"{path} is a {signed.kind.split()[1]}, not a {kind}")
    if signed.format != _FORMAT:
        raise damaged
    try:
        signer = Lineage.from_bytes(signed.signer)
        signer.current.verify(signed.kind.encode(), signed.content, signed.signature)
    except TransportError:
        raise damaged from None
    return signer, signed.content


def _require_known_format(path: Path, number: int) -> None:
    if number > _FORMAT:
        raise BadInput(
            f"{path} has format {number}, newer than the format {_FORMAT} that this program "
            "reads: upgrade edge-agent, unless the file is damaged"
        )


def _format_of(data: bytes) -> int:
    """Whatever fields a later format has after it."""
    with suppress(BadInput):
        match cbor.loads(data):
            case [str(), int(number), *_]:
                return number
    return 0


def _content(path: Path, largest: int) -> bytes:
    """Nothing, if it is too large or begins wrongly. A pipe or a device states no size."""
    pieces: list[bytes] = []
    with open_bytes(path) as file:
        if os.fstat(file.fileno()).st_size > largest:
            return b""
        for piece in iter(partial(file.read, _READ_AT_ONCE), b""):
            pieces.append(piece)
            if not _BEGINNING.match(pieces[0]) or sum(map(len, pieces)) > largest:
                return b""
    return b"".join(pieces)
