"""An attested hub's decryption key, which exists only in the memory of its guest.

An update's values are sealed to it inside an ordinary bundle. So the hub stores them as they came,
and everything but closing a round works without the key.
"""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from edge_agent.errors import BadInput
from edge_agent.node import messages
from edge_agent.node.messages import Confined, Update
from transport.bundle import SUITE
from transport.identity import PublicIdentity

KEY_BYTES = 32
_MARK_BYTES = 8


@dataclass(frozen=True)
class Guest:
    """`recipe` is the only one that may be run: the disk, and so the stored one, is the host's."""

    seed: bytes = field(repr=False)
    recipe: Path | None = None

    @cached_property
    def key(self) -> bytes:
        return X25519PrivateKey.from_private_bytes(self.seed).public_key().public_bytes_raw()

    def open(self, sealed: bytes, purpose: bytes) -> bytes:
        try:
            key = X25519PrivateKey.from_private_bytes(self.seed)
            return SUITE.decrypt(sealed, key, _info(purpose))
        except InvalidTag, ValueError:
            raise BadInput("it does not decrypt with the guest's key") from None

    def payload_of(self, update: Update) -> bytes:
        assert update.confined
        return self.open(update.payload, b"update" + update.confined.digest)


def seal(key: bytes, plain: bytes, purpose: bytes) -> bytes:
    try:
        return SUITE.encrypt(plain, X25519PublicKey.from_public_bytes(key), _info(purpose))
    except ValueError:
        raise BadInput("the guest's key is unusable") from None


def confined(update: Update, key: bytes) -> Update:
    digest = digest_of(update)
    payload = seal(key, update.payload, b"update" + digest)
    return update._replace(payload=payload, confined=Confined(mark(key), digest))


def digest_of(update: Update) -> bytes:
    """The same whatever key it is sealed to, which is how it counts once."""
    if update.confined:
        return update.confined.digest
    return hashlib.sha256(messages.encode(update)).digest()[: messages.SHORT_HASH_BYTES]


def mark(key: bytes) -> bytes:
    return key[:_MARK_BYTES]


def binding(hub: PublicIdentity, key: bytes) -> bytes:
    """What evidence vouches for. The hub is named by its first keys, which outlast rotations."""
    return b"edge-agent guest key" + hub.to_bytes() + key


def _info(purpose: bytes) -> bytes:
    return b"edge-agent guest " + purpose
