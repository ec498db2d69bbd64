"""A node's keys over time: those that it began with, and a chain of successions.

    succession: new signing key (32) | new exchange key (32) | signature (64)

The key before signs each one, together with the whole lineage so far. A chain is public and proves
itself, so it may come by any way and from anyone. It does not prove that the node holds the keys
that it names: they may be another node's, so whatever is derived from them must name both ends.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from transport.errors import TransportError
from transport.identity import PUBLIC_BYTES, SIGNATURE_BYTES, Identity, PublicIdentity

_KEYS_BYTES = PUBLIC_BYTES - 1
SUCCESSION_BYTES = _KEYS_BYTES + SIGNATURE_BYTES
MOST_SUCCESSIONS = 1000
LONGEST_LINEAGE_BYTES = PUBLIC_BYTES + MOST_SUCCESSIONS * SUCCESSION_BYTES
_CONTEXT = b"succession"


@dataclass(frozen=True)
class Lineage:
    """Generation 0 is `first`. Only `from_bytes` and `followed` check the chain."""

    first: PublicIdentity
    chain: bytes = b""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """With no successions, these are the bytes of a public identity."""
        return cls(PublicIdentity.from_bytes(data[:PUBLIC_BYTES])).followed(data[PUBLIC_BYTES:])

    @classmethod
    def of(cls, identity: Identity) -> Self:
        return cls(identity.first, identity.history[PUBLIC_BYTES:])

    def to_bytes(self) -> bytes:
        return self.first.to_bytes() + self.chain

    @property
    def generation(self) -> int:
        return len(self.chain) // SUCCESSION_BYTES

    @cached_property
    def current(self) -> PublicIdentity:
        return self.at(self.generation)

    def at(self, generation: int) -> PublicIdentity:
        if generation == 0:
            return self.first
        keys = self.between(generation - 1, generation)[:_KEYS_BYTES]
        public = PublicIdentity.from_bytes(self.first.to_bytes()[:1] + keys)
        return replace(public, first_id=self.first.node_id)

    def between(self, start: int, end: int | None = None) -> bytes:
        """The successions that lead from one generation to a later one, or to the newest."""
        return self.chain[
            start * SUCCESSION_BYTES : None if end is None else end * SUCCESSION_BYTES
        ]

    def followed(self, successions: bytes) -> Self:
        """Those already known are skipped. Any other must be signed by the newest key so far."""
        if len(successions) > MOST_SUCCESSIONS * SUCCESSION_BYTES:
            raise TransportError(f"a chain has more than {MOST_SUCCESSIONS:,} changes of keys")
        if len(successions) % SUCCESSION_BYTES:
            raise TransportError("a chain of keys is cut short")
        lineage, known = self, set(_split(self.chain))
        for each in _split(successions):
            if each in known:
                continue
            try:
                message = lineage.to_bytes() + each[:_KEYS_BYTES]
                lineage.current.verify(_CONTEXT, message, each[_KEYS_BYTES:])
            except TransportError:
                raise TransportError(
                    f"new keys are not signed by {lineage.current.fingerprint}, the newest known "
                    "here; they are damaged, or the node was restored, or its keys were copied"
                ) from None
            lineage = lineage._longer(each)
        return lineage

    def succeeded(self, signer: Identity, successor: PublicIdentity) -> Self:
        keys = successor.to_bytes()[1:]
        return self._longer(keys + signer.sign(_CONTEXT, self.to_bytes() + keys))

    def begins(self, other: Lineage) -> bool:
        """Whether `other` is this lineage, or this one grown longer."""
        return other.to_bytes().startswith(self.to_bytes())

    def generation_that_signed(self, context: bytes, message: bytes, signature: bytes) -> int:
        """For what was signed long ago. Anything new must be checked against `current`."""
        for generation in range(self.generation, 0, -1):
            try:
                self.at(generation).verify(context, message, signature)
            except TransportError:
                continue
            return generation
        self.first.verify(context, message, signature)
        return 0

    def _longer(self, succession: bytes) -> Self:
        if self.generation >= MOST_SUCCESSIONS:
            raise TransportError(f"a node's keys can be rotated only {MOST_SUCCESSIONS:,} times")
        longer = replace(self, chain=self.chain + succession)
        _ = longer.current  # Raises if its exchange key is unusable.
        return longer


def _split(chain: bytes) -> list[bytes]:
    return [chain[at : at + SUCCESSION_BYTES] for at in range(0, len(chain), SUCCESSION_BYTES)]
