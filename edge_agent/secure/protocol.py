"""One secure round, after Bonawitz et al. (2017), in two contacts.

1. A member uploads its integers under a self mask and one mask for each other seat, with a Shamir
   share of each seed in an envelope for each seat.
2. The hub fixes who uploaded. For each uploader, members release the share of its self mask, and
   those of its masks with the seats that did not upload. The other masks cancel in the sum.

An uploader's seeds are in the order of the seats, and its own seat's is the self mask.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from edge_agent.errors import BadInput
from edge_agent.node import messages
from edge_agent.node.enrolment import vouched_name
from edge_agent.node.messages import Descriptor, Masking, Witness
from edge_agent.secure import ring, sharing
from edge_agent.secure.sharing import SEED_BYTES
from transport.bundle import HPKE_BYTES, SUITE
from transport.errors import TransportError
from transport.identity import Identity, Opener, PublicIdentity
from transport.lineage import Lineage

_UPLOAD_CONTEXT = b"masked upload"
_NO_KEYS = "its roster does not have this agent's keys"


@dataclass(frozen=True)
class Round:
    """A descriptor that has been read. Everything in a round is bound to its `digest`."""

    descriptor: Descriptor
    digest: bytes
    keys: tuple[PublicIdentity, ...]

    @classmethod
    def of(cls, descriptor: Descriptor) -> Round:
        try:
            keys = tuple(Lineage.from_bytes(seat.lineage).current for seat in descriptor.roster)
        except TransportError as fault:
            raise BadInput(f"its roster has bad keys: {fault}") from None
        return cls(descriptor, digest_of(descriptor), keys)

    @classmethod
    def vouched(
        cls, descriptor: Descriptor, authority: PublicIdentity, hub_id: bytes, smallest: int
    ) -> Round:
        """As a member reads it. The hub could otherwise fill a roster with keys of its own."""
        if (size := len(descriptor.roster)) < smallest:
            raise BadInput(f"its roster has {size} members, and the fewest allowed is {smallest}")
        names = {vouched_name(authority, hub_id, seat) for seat in descriptor.roster}
        read = cls.of(descriptor)
        if min(len(names), len({key.node_id for key in read.keys})) < size:
            raise BadInput("its roster has a member twice")
        if not ring.reach(descriptor.bits, size):
            raise BadInput(f"{descriptor.bits} bits cannot hold a sum of {size}")
        return read

    @property
    def threshold(self) -> int:
        return threshold(len(self.keys))

    @property
    def reach(self) -> int:
        return ring.reach(self.descriptor.bits, len(self.keys))

    def seat_of(self, keys: PublicIdentity) -> int:
        if keys not in self.keys:
            raise BadInput(_NO_KEYS)
        return self.keys.index(keys)


def threshold(members: int) -> int:
    """Over two thirds, so that telling members different things cannot unmask one of them."""
    return 2 * members // 3 + 1


def digest_of(descriptor: Descriptor) -> bytes:
    return hashlib.sha256(b"edge-agent round" + messages.encode(descriptor)).digest()


def mask(
    round_: Round,
    identity: Identity,
    integers: NDArray[np.integer],
    random_bytes: Callable[[int], bytes],
) -> tuple[bytes, Masking]:
    """Never twice in one round: the two would differ only by their self masks."""
    own, size = round_.seat_of(identity.public), len(round_.keys)
    seeds = [
        random_bytes(SEED_BYTES) if seat == own else _pair_seed(round_, identity, seat)
        for seat in range(size)
    ]
    values = integers.astype(np.uint16)
    ring.add_masks(values, ((seed, _sign(own, seat)) for seat, seed in enumerate(seeds)))
    by_seat = zip(*(sharing.split(seed, round_.threshold, size) for seed in seeds), strict=True)
    commitments = list(map(sharing.commitment, seeds))
    summary = _summary(commitments)
    envelopes = [
        SUITE.encrypt(
            b"".join(shares),
            X25519PublicKey.from_public_bytes(round_.keys[seat].exchange_key),
            _address(round_, own, summary, seat),
        )
        for seat, shares in enumerate(by_seat)
    ]
    signature = identity.sign(_UPLOAD_CONTEXT, round_.digest + summary)
    masking = Masking(round_.digest, commitments, signature, envelopes)
    return ring.pack(values, round_.descriptor.bits), masking


def check_upload(round_: Round, seat: int, masking: Masking) -> None:
    """At the hub, so that one bad upload does not make every member refuse the round."""
    size = len(round_.keys)
    sizes = [len(envelope) for envelope in masking.envelopes]
    if len(masking.commitments) != size or sizes != [size * SEED_BYTES + HPKE_BYTES] * size:
        raise BadInput("its key shares do not fit the roster")
    _check_witness(round_, witness(seat, masking, seat))


def witness(uploader: int, masking: Masking, recipient: int) -> Witness:
    summary = _summary(masking.commitments)
    return Witness(uploader, summary, masking.signature, masking.envelopes[recipient])


def release(round_: Round, openers: Iterable[Opener], witnesses: Sequence[Witness]) -> list[bytes]:
    """For each uploader, the shares that the hub may have. Never for two sets in one round."""
    uploaders = [each.seat for each in witnesses]
    if uploaders != sorted(set(uploaders) & set(range(len(round_.keys)))):
        raise BadInput("its uploaders are not distinct members of the roster")
    if len(uploaders) < round_.threshold:
        raise BadInput(f"it has {len(uploaders)} uploaders, and needs {round_.threshold}")
    for each in witnesses:
        _check_witness(round_, each)
    if (opener := next((each for each in openers if each.public in round_.keys), None)) is None:
        raise BadInput(_NO_KEYS)
    return [_released(round_, opener, each, uploaders) for each in witnesses]


def unmask(
    round_: Round,
    total: ring.Residues,
    commitments: Mapping[int, Sequence[bytes]],
    answers: Mapping[int, Sequence[bytes]],
) -> NDArray[np.int16] | None:
    """The uploaders' sum, from that of their uploads; None while too few shares are good.

    `commitments` are by uploader, and `answers` by the seat that released them.
    """
    recovery, masks = sharing.Recovery(round_.threshold), []
    for place, uploader in enumerate(uploaders := sorted(commitments)):
        wanted = _removable(round_, uploader, uploaders)
        given = {
            seat: answer[place]
            for seat, answer in answers.items()
            if len(answer) == len(uploaders) and len(answer[place]) == len(wanted) * SEED_BYTES
        }
        for at, other in enumerate(wanted):
            shares = {seat: _share(released, at) for seat, released in given.items()}
            if (seed := recovery.seed(shares, commitments[uploader][other])) is None:
                return None
            masks.append((seed, -_sign(uploader, other)))
    ring.add_masks(values := total.copy(), masks)
    return ring.signed(values, round_.descriptor.bits)


def _removable(round_: Round, uploader: int, uploaders: Collection[int]) -> list[int]:
    """Its self mask, and its masks with seats whose own self masks are never released."""
    return [seat for seat in range(len(round_.keys)) if seat == uploader or seat not in uploaders]


def _released(round_: Round, opener: Opener, each: Witness, uploaders: Collection[int]) -> bytes:
    address = _address(round_, each.seat, each.summary, round_.seat_of(opener.public))
    try:
        shares = SUITE.decrypt(each.envelope, opener.exchange_key, address)
    except InvalidTag, ValueError:
        return b""  # Other members' shares may still be enough.
    return b"".join(_share(shares, seat) for seat in _removable(round_, each.seat, uploaders))


def _check_witness(round_: Round, each: Witness) -> None:
    try:
        round_.keys[each.seat].verify(_UPLOAD_CONTEXT, round_.digest + each.summary, each.signature)
    except TransportError:
        raise BadInput("an upload is not signed for this round by its member") from None


def _pair_seed(round_: Round, identity: Identity, other: int) -> bytes:
    """It names both seats, or a dropout that copied a member's key would give its seeds away."""
    purpose = b"edge-agent pair mask" + bytes(sorted([round_.seat_of(identity.public), other]))
    derivation = HKDF(hashes.SHA256(), SEED_BYTES, round_.digest, purpose)
    return derivation.derive(identity.opener.shared_secret(round_.keys[other]))


def _sign(uploader: int, other: int) -> int:
    return 1 if uploader <= other else -1


def _address(round_: Round, uploader: int, summary: bytes, recipient: int) -> bytes:
    """An envelope opens only as what it is, so one upload's cannot pass for another's."""
    return b"edge-agent shares" + round_.digest + summary + bytes([uploader, recipient])


def _summary(commitments: Sequence[bytes]) -> bytes:
    return hashlib.sha256(b"".join(commitments)).digest()


def _share(shares: bytes, place: int) -> bytes:
    return shares[place * SEED_BYTES : (place + 1) * SEED_BYTES]
