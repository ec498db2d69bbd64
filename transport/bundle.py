"""Bundles: signed by the sender, encrypted to the recipient, and the same on every carrier.

    version (1) | suite (1) | sender id (8) | recipient id (8) | HPKE of:
        signature (64) | length of kind (1) | kind | body

The signature covers the header and the recipient's keys, so a recipient cannot pass a bundle on
as if the sender had addressed it to someone else.
"""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from transport.errors import NewerFormatError, TransportError
from transport.identity import NODE_ID_BYTES, SIGNATURE_BYTES, Identity, Opener, PublicIdentity

FORMAT_VERSION = 1
HEADER_BYTES = 2 + 2 * NODE_ID_BYTES
BUNDLE_ID_BYTES = 8
MAX_BUNDLE_BYTES = 1 << 30

_SUITE_ID = 1  # Ed25519 over SHA-256, inside this:
SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
HPKE_BYTES = 32 + 16  # the encapsulated key and the tag
_MAX_KIND_BYTES = 255


class UndecryptableError(TransportError):
    """The bundle is damaged, or is for other keys of the same node."""


def overhead(kind: str) -> int:
    """How much longer a bundle is than its body."""
    return HEADER_BYTES + HPKE_BYTES + SIGNATURE_BYTES + 1 + len(kind.encode())


def seal(sender: Identity, recipient: PublicIdentity, kind: str, body: bytes) -> bytes:
    """Each call gives different bytes and so a new bundle id: store the result to send it again."""
    name = kind.encode()
    if not 0 < len(name) <= _MAX_KIND_BYTES:
        raise TransportError(f"a bundle's kind must be 1 to {_MAX_KIND_BYTES} bytes long")
    _check_size(len(body) + overhead(kind))
    header = bytes([FORMAT_VERSION, _SUITE_ID]) + sender.public.node_id + recipient.node_id
    content = bytes([len(name)]) + name + body
    context = _context(header, recipient)
    key = X25519PublicKey.from_public_bytes(recipient.exchange_key)
    return header + SUITE.encrypt(sender.sign(context, content) + content, key, info=context)


def unseal(recipient: Opener, sender: PublicIdentity, data: bytes) -> tuple[str, bytes]:
    """Return the kind and body of a bundle that `sender` sealed for `recipient`."""
    _check_size(len(data))
    sender_id, recipient_id = addressing(data)
    if recipient_id != recipient.public.node_id:
        raise TransportError(f"the bundle is for another node ({recipient_id.hex()})")
    if sender_id != sender.node_id:
        raise TransportError(
            f"the bundle is from node {sender_id.hex()}, not from {sender.node_id.hex()}"
        )
    context = _context(data[:HEADER_BYTES], recipient.public)
    try:
        plain = SUITE.decrypt(memoryview(data)[HEADER_BYTES:], recipient.exchange_key, context)
    except InvalidTag, ValueError:
        raise UndecryptableError(
            "the bundle is damaged or cut short: it does not decrypt"
        ) from None
    signature, content = plain[:SIGNATURE_BYTES], plain[SIGNATURE_BYTES:]
    sender.verify(context, content, signature)
    return _split_content(content)


def addressing(data: bytes) -> tuple[bytes, bytes]:
    """The sender's and recipient's ids, from the first HEADER_BYTES. Only `unseal` proves them."""
    if len(data) < HEADER_BYTES or data[0] == 0:
        raise TransportError("this is not a bundle, or it is cut short")
    if data[0] > FORMAT_VERSION:
        raise NewerFormatError(
            f"the bundle has format version {data[0]}, newer than the version {FORMAT_VERSION} "
            "that this program reads: upgrade edge-agent, unless the bundle is damaged"
        )
    if data[1] != _SUITE_ID:
        raise NewerFormatError(
            f"the bundle uses cipher suite {data[1]}, which this program does not know: "
            "upgrade edge-agent, unless the bundle is damaged"
        )
    return data[2 : 2 + NODE_ID_BYTES], data[2 + NODE_ID_BYTES : HEADER_BYTES]


def bundle_id(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:BUNDLE_ID_BYTES]


def _context(header: bytes, recipient: PublicIdentity) -> bytes:
    return b"edge-agent bundle" + header + recipient.to_bytes()


def _check_size(size: int) -> None:
    if size > MAX_BUNDLE_BYTES:
        raise TransportError(f"a bundle of {size:,} bytes is over the {MAX_BUNDLE_BYTES:,} limit")


def _split_content(content: bytes) -> tuple[str, bytes]:
    if not content or not 0 < content[0] < len(content):
        raise TransportError("the bundle is signed but does not name its kind")
    end = 1 + content[0]
    try:
        return content[1:end].decode(), content[end:]
    except UnicodeDecodeError:
        raise TransportError("the bundle is signed but its kind is not text") from None
