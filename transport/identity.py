"""Who a node is: an Ed25519 key that signs and an X25519 key that others encrypt to."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from transport.errors import NewerFormatError, TransportError

NODE_ID_BYTES = 8
SIGNATURE_BYTES = 64
_KEY_BYTES = 32
PUBLIC_BYTES = 1 + 2 * _KEY_BYTES
# The leading byte keeps a secret identity from being read as a public one, and the reverse.
_PUBLIC_TAG = b"\x01"
_SECRET_TAG = b"\x81"
_ROTATED_TAG = b"\x82"
_LAST_SECRET_TAG = b"\x8f"  # Those up to here are kept for later releases.


@dataclass(frozen=True, repr=False)
class PublicIdentity:
    """The two public keys of a node. After a rotation, `first_id` is the id that it keeps."""

    signing_key: bytes
    exchange_key: bytes
    first_id: bytes | None = None

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        identity = cls(*_split_keys(data, _PUBLIC_TAG, "public"))
        # A low-order key would be accepted at enrolment and then fail at every use.
        _exchange(X25519PrivateKey.from_private_bytes(bytes(_KEY_BYTES)), identity)
        return identity

    def to_bytes(self) -> bytes:
        return _PUBLIC_TAG + self.signing_key + self.exchange_key

    @cached_property
    def node_id(self) -> bytes:
        return self.first_id or self._digest()[:NODE_ID_BYTES]

    @property
    def fingerprint(self) -> str:
        """128 bits for people to compare. Until a rotation, the first half is the node id."""
        return self._digest()[:16].hex("-", 2)

    def verify(self, context: bytes, message: bytes, signature: bytes) -> None:
        """Raise unless this node signed `message` for the purpose named by `context`."""
        key = Ed25519PublicKey.from_public_bytes(self.signing_key)
        try:
            key.verify(signature, _signed_digest(context, message))
        except InvalidSignature:
            raise TransportError(f"the signature is not that of node {self.fingerprint}") from None

    def _digest(self) -> bytes:
        return hashlib.sha256(b"edge-agent identity" + self.to_bytes()).digest()

    def __repr__(self) -> str:
        return f"PublicIdentity({self.fingerprint})"


@dataclass(frozen=True)
class Opener:
    """The secret exchange key that goes with `public`. It is all that is kept of retired keys."""

    public: PublicIdentity
    exchange_seed: bytes = field(repr=False)

    @cached_property
    def exchange_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self.exchange_seed)

    def shared_secret(self, peer: PublicIdentity) -> bytes:
        """The raw X25519 secret that only this node and `peer` know. Derive keys from it."""
        return _exchange(self.exchange_key, peer)


@dataclass(frozen=True)
class Identity:
    """The two secret keys of a node. They never leave it.

    After a rotation, `history` is its lineage as bytes, and `retired_seeds` are the earlier
    exchange keys that it still keeps, newest first.
    """

    signing_seed: bytes = field(repr=False)
    exchange_seed: bytes = field(repr=False)
    history: bytes = field(default=b"", repr=False)
    retired_seeds: tuple[bytes, ...] = field(default=(), repr=False)

    @classmethod
    def generate(cls, random_bytes: Callable[[int], bytes] = os.urandom) -> Self:
        return cls(random_bytes(_KEY_BYTES), random_bytes(_KEY_BYTES))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if _ROTATED_TAG < data[:1] <= _LAST_SECRET_TAG:
            raise NewerFormatError(
                "this node's secret identity has a newer format than this program reads: "
                "upgrade edge-agent, unless the file is damaged"
            )
        if not data.startswith(_ROTATED_TAG):
            return cls(*_split_keys(data, _SECRET_TAG, "secret"))
        content, checksum = data[1:-_KEY_BYTES], data[-_KEY_BYTES:]
        if hashlib.sha256(content).digest() != checksum:
            raise TransportError("this node's secret identity is damaged")
        end = 2 + _KEY_BYTES * int.from_bytes(content[:2])
        seeds = [content[at : at + _KEY_BYTES] for at in range(2, end, _KEY_BYTES)]
        return cls(seeds[0], seeds[1], content[end:], tuple(seeds[2:]))

    def to_bytes(self) -> bytes:
        seeds = self.signing_seed, self.exchange_seed, *self.retired_seeds
        if not self.history:
            return _SECRET_TAG + b"".join(seeds)
        content = len(seeds).to_bytes(2) + b"".join(seeds) + self.history
        return _ROTATED_TAG + content + hashlib.sha256(content).digest()

    @cached_property
    def public(self) -> PublicIdentity:
        return PublicIdentity(
            self._signing_key.public_key().public_bytes_raw(),
            X25519PrivateKey.from_private_bytes(self.exchange_seed).public_key().public_bytes_raw(),
            self.first.node_id if self.history else None,
        )

    @cached_property
    def first(self) -> PublicIdentity:
        """The keys that this node began with."""
        if not self.history:
            return self.public
        return PublicIdentity.from_bytes(self.history[:PUBLIC_BYTES])

    @cached_property
    def opener(self) -> Opener:
        return Opener(self.public, self.exchange_seed)

    def sign(self, context: bytes, message: bytes) -> bytes:
        """`context` names the purpose, so that a signature made for one is void for all others."""
        return self._signing_key.sign(_signed_digest(context, message))

    @cached_property
    def _signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.signing_seed)


def _exchange(key: X25519PrivateKey, peer: PublicIdentity) -> bytes:
    try:
        return key.exchange(X25519PublicKey.from_public_bytes(peer.exchange_key))
    except ValueError:
        raise TransportError(f"node {peer.fingerprint} has an unusable encryption key") from None


def _split_keys(data: bytes, tag: bytes, which: str) -> tuple[bytes, bytes]:
    if len(data) != len(tag) + 2 * _KEY_BYTES or not data.startswith(tag):
        raise TransportError(f"this is not a node's {which} identity, or it is damaged")
    keys = data[len(tag) :]
    return keys[:_KEY_BYTES], keys[_KEY_BYTES:]


def _signed_digest(context: bytes, message: bytes) -> bytes:
    # Ed25519 reads its input twice, so a large model is hashed once beforehand.
    digest = hashlib.sha256(b"edge-agent signature" + len(context).to_bytes(4) + context)
    digest.update(message)
    return digest.digest()
