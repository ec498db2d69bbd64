"""The two files of enrolment: an agent's request, and the grant that answers it."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from edge_agent.errors import BadInput
from edge_agent.node.messages import Manifest, Policy, Whole, decode, encode
from transport import bundle
from transport.errors import TransportError
from transport.identity import Identity, PublicIdentity

_FORMAT = 1
_LARGEST_REQUEST = 4096
_NAME = re.compile(r"[^\W_][\w.-]{0,39}")


class Signed(NamedTuple):
    """The outside of both files. A request is signed by its agent, a grant by the enrolment key."""

    kind: Literal["edge-agent request", "edge-agent grant"]
    format: Whole
    signer: bytes
    content: bytes
    signature: bytes


class Grant(NamedTuple):
    name: str
    hub: bytes
    address: str
    policy: Policy
    layout: Any
    classes: list[str] | None
    columns: list[str] | None
    frozen: bytes
    manifest: Manifest
    snapshot: bytes
    last_sequence: Whole


def check_name(name: str) -> str:
    """A name becomes a file name and a table cell, so it is kept plain."""
    if not _NAME.fullmatch(name):
        raise BadInput(
            f"{name!r} cannot be a name: use up to 40 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit"
        )
    return name


def make_request(identity: Identity, name: str) -> bytes:
    return _signed(identity, "edge-agent request", name.encode())


def read_request(path: Path) -> tuple[str, PublicIdentity]:
    signer, content = _read(path, "request", _LARGEST_REQUEST)
    return check_name(content.decode(errors="replace")), signer


def make_grant(authority: Identity, agent: PublicIdentity, grant: Grant) -> bytes:
    sealed = bundle.seal(authority, agent, "grant", encode(grant))
    return _signed(authority, "edge-agent grant", sealed)


def read_grant(path: Path, identity: Identity) -> tuple[PublicIdentity, Grant]:
    """The enrolment key that signed it, and what it says."""
    authority, sealed = _read(path, "grant", bundle.MAX_BUNDLE_BYTES)
    if bundle.addressing(sealed)[1] != identity.public.node_id:
        raise BadInput(f"{path} is a grant for another agent, or for keys that this one replaced")
    return authority, decode(Grant, bundle.unseal(identity, authority, sealed)[1])


def _signed(signer: Identity, kind: Any, content: bytes) -> bytes:
    signature = signer.sign(kind.encode(), content)
    return encode(Signed(kind, _FORMAT, signer.public.to_bytes(), content, signature))


def _read(path: Path, kind: str, largest: int) -> tuple[PublicIdentity, bytes]:
    damaged = BadInput(f"{path} is damaged, or is not a {kind}")
    try:
        if path.stat().st_size > largest:
            raise damaged
        signed = decode(Signed, path.read_bytes())
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except BadInput:
        raise damaged from None
    if signed.kind != f"edge-agent {kind}":
        raise BadInput(f"{path} is a {signed.kind.split()[1]}, not a {kind}")
    if signed.format != _FORMAT:
        raise BadInput(f"{path} is damaged, or from a newer edge-agent (format {signed.format})")
    try:
        signer = PublicIdentity.from_bytes(signed.signer)
        signer.verify(signed.kind.encode(), signed.content, signed.signature)
    except TransportError:
        raise damaged from None
    return signer, signed.content
