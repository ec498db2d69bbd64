"""Encrypting and authenticating datagrams between two nodes.

AES-SIV needs no nonce, so a node restored from a backup cannot reuse one. Each direction has its
own key, so a datagram cannot be reflected to its sender.

A long datagram starts with the version and its sender's id, and names its call inside. A short one
starts with two bytes of the id, and is bound to a call that both ends already know.
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from transport.identity import NODE_ID_BYTES, Opener, PublicIdentity
from transport.wire import CallId, varints

_VERSION = b"\x01"
_SHORT_BIT = 0x80
_TAG_BYTES = 16
LONG_HEADER_BYTES = len(_VERSION) + NODE_ID_BYTES
SHORT_HEADER_BYTES = 2


def long_sender(datagram: bytes) -> bytes | None:
    """The id that a long datagram claims, or None for anything else."""
    if datagram.startswith(_VERSION) and len(datagram) > LONG_HEADER_BYTES + _TAG_BYTES:
        return datagram[len(_VERSION) : LONG_HEADER_BYTES]
    return None


def short_header(node_id: bytes) -> bytes:
    return bytes([node_id[0] | _SHORT_BIT, node_id[1]])


def binding(call: CallId, *, from_caller: bool) -> bytes:
    """What ties a short datagram to one direction of one call. It is authenticated, not sent."""
    return varints(from_caller, *call)


class Cipher:
    def __init__(self, opener: Opener, peer: PublicIdentity) -> None:
        secret = opener.shared_secret(peer)
        self._outward = _key(secret, opener.public, peer)
        self._inward = _key(secret, peer, opener.public)
        self._long_header = _VERSION + opener.public.node_id
        self._short_header = short_header(opener.public.node_id)

    def seal(self, plain: bytes, bound_to: bytes | None) -> bytes:
        """A short datagram if it is bound to a call, and otherwise a long one."""
        header = self._long_header if bound_to is None else self._short_header
        return header + self._outward.encrypt(plain, [header + (bound_to or b"")])

    def open(self, datagram: bytes, bound_to: bytes | None) -> bytes | None:
        cut = LONG_HEADER_BYTES if bound_to is None else SHORT_HEADER_BYTES
        if len(datagram) <= cut + _TAG_BYTES:
            return None
        try:
            return self._inward.decrypt(datagram[cut:], [datagram[:cut] + (bound_to or b"")])
        except InvalidTag:
            return None


def _key(secret: bytes, sender: PublicIdentity, recipient: PublicIdentity) -> AESSIV:
    info = b"edge-agent link" + _VERSION + sender.to_bytes() + recipient.to_bytes()
    return AESSIV(HKDF(SHA256(), length=64, salt=None, info=info).derive(secret))
