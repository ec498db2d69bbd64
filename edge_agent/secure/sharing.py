"""Shamir shares of seeds. Too few or wrong shares give a wrong seed silently, hence the hashes."""

import hashlib
from collections.abc import Mapping
from itertools import combinations, islice

from Crypto.Protocol.SecretSharing import Shamir

SEED_BYTES = 32
_HALF = 16  # The library shares 128 bits at a time.
_SUBSETS_TRIED = 64


def commitment(seed: bytes) -> bytes:
    return hashlib.sha256(b"edge-agent mask seed" + seed).digest()


def split(seed: bytes, threshold: int, members: int) -> list[bytes]:
    """One share for each seat."""
    first, second = (Shamir.split(threshold, members, half, ssss=False) for half in _halves(seed))
    return [one + other for (_, one), (_, other) in zip(first, second, strict=True)]


class Recovery:
    """Remembers whose shares were good, so that one member's bad shares are costly only once."""

    def __init__(self, threshold: int) -> None:
        self._threshold = threshold
        self._good: tuple[int, ...] = ()

    def seed(self, shares: Mapping[int, bytes], committed: bytes) -> bytes | None:
        """From shares by seat; None unless enough of them give the seed that was committed to."""
        seats = sorted(shares, key=lambda seat: seat not in self._good)
        spare = len(seats) - self._threshold
        for left_out in islice(combinations(reversed(seats), max(0, spare)), _SUBSETS_TRIED):
            chosen = tuple(seat for seat in seats if seat not in left_out)
            if spare >= 0 and commitment(seed := _combine(shares, chosen)) == committed:
                self._good = chosen
                return seed
        return None


def _combine(shares: Mapping[int, bytes], seats: tuple[int, ...]) -> bytes:
    halves = zip(*(_halves(shares[seat]) for seat in seats), strict=True)
    points = (list(zip((seat + 1 for seat in seats), half, strict=True)) for half in halves)
    return b"".join(Shamir.combine(each, ssss=False) for each in points)


def _halves(value: bytes) -> tuple[bytes, bytes]:
    return value[:_HALF], value[_HALF:]
