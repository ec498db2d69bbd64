"""Vectors of integers modulo a power of two: masked, packed, and added up."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from edge_agent.errors import BadInput

MOST_BITS = 16
# They wrap at 2^16, which every smaller power of two divides.
Residues = NDArray[np.uint16]

_CHUNK = 1 << 18


def reach(bits: int, members: int) -> int:
    """How far from zero each member's integers may be, so that their sum never wraps."""
    return int((2 ** (bits - 1) - 1) // members)


def add_masks(values: Residues, masks: Iterable[tuple[bytes, int]]) -> None:
    """Each seed's AES-256 keystream, times its sign."""
    zeros = bytes(2 * min(_CHUNK, len(values)))
    for seed, sign in masks:
        stream = Cipher(algorithms.AES256(seed), modes.CTR(bytes(16))).encryptor()
        for start in range(0, len(values), _CHUNK):
            part = values[start : start + _CHUNK]
            mask = np.frombuffer(stream.update(zeros), "<u2", len(part))
            (np.add if sign > 0 else np.subtract)(part, mask, out=part)


def packed_size(count: int, bits: int) -> int:
    return (count + 7) // 8 * bits


def pack(values: Residues, bits: int) -> bytes:
    """One plane for each bit. The bits above `bits` are dropped."""
    planes = (np.packbits((values >> bit) & 1).tobytes() for bit in range(bits))
    return b"".join(planes)


def unpack(data: bytes, count: int, bits: int) -> Residues:
    if len(data) != packed_size(count, bits):
        raise BadInput(f"it does not hold {count:,} values of {bits} bits")
    values = np.zeros(count, np.uint16)
    for bit, plane in enumerate(np.frombuffer(data, np.uint8).reshape(bits, -1)):
        values |= np.unpackbits(plane, count=count).astype(np.uint16) << bit
    return values


def signed(values: Residues, bits: int) -> NDArray[np.int16]:
    """The integers nearest to zero that have these residues."""
    spare = MOST_BITS - bits
    return (values << spare).view(np.int16) >> spare
