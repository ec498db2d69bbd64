"""Poisson sampling and Gaussian noise from a cryptographic generator.

Whoever can predict the sample or the noise can subtract it, so both come from the AES-256-CTR
key stream and never from torch's or NumPy's generators.
"""

import math
import os
from functools import cache

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
lazy import torch

from edge_agent.privacy import ziggurat

KEY_BYTES = 32
_VALUES_A_BLOCK = 1 << 16  # a block's intermediate arrays stay in the processor's cache
_ZEROS = memoryview(bytes(8 * _VALUES_A_BLOCK))


class Randomness:
    """One stream of secret randomness. Not to be shared between threads or across a fork.

    The operating system supplies the key. Pass one only in tests and simulations: two runs with
    the same key draw the same noise, and their difference has none.
    """

    def __init__(self, key: bytes | None = None) -> None:
        if key is None:
            key = os.urandom(KEY_BYTES)
        if len(key) != KEY_BYTES:
            raise ValueError(f"the key must be {KEY_BYTES} bytes, not {len(key)}")
        self._stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def poisson_sample(self, count: int, rate: float) -> NDArray[np.int64]:
        """Sorted indices below `count`, each included independently with probability `rate`.

        The gaps between chosen indices are geometric, so the cost follows the number chosen.
        """
        if count < 0 or not 0 <= rate <= 1:
            raise ValueError(f"cannot sample {count} records at rate {rate}")
        if rate == 1:
            return np.arange(count, dtype=np.int64)
        # Rounding must err towards sampling less than the ledger was charged for.
        rate = rate * (1 - 2.0**-32) - 2.0**-52
        if rate <= 0 or count == 0:
            return np.empty(0, dtype=np.int64)

        parts = []
        last = -1
        while last < count:
            expected = (count - last) * rate
            draws = int(expected + 2 * math.sqrt(expected)) + 4
            uniform = self._uniform(draws)
            skipped = np.minimum(np.log(uniform) / math.log1p(-rate), count).astype(np.int64)
            parts.append(last + np.cumsum(skipped + 1))
            last = int(parts[-1][-1])
        chosen = np.concatenate(parts)
        return chosen[: np.searchsorted(chosen, count)]

    def normal(self, count: int, deviation: float = 1.0) -> torch.Tensor:
        """`count` normal values around zero, as float32 on the CPU, from a `ziggurat`.

        The tails come from 64-bit uniforms and reach beyond 12σ. With the 24 bits of a float32
        uniform they would end near 6σ, and a value beyond that would betray a record.
        """
        steps = torch.from_numpy(_steps())
        noise = torch.empty(count, dtype=torch.float32, device="cpu")
        values, elsewhere = noise.numpy(), [np.empty(0, np.intp)]
        for start in range(0, count, _VALUES_A_BLOCK):
            block = values[start : start + _VALUES_A_BLOCK]
            size = len(block)
            slots = self._words((size + 3) // 4).view(np.uint16)[:size] & (ziggurat.SLOTS - 1)
            chosen = torch.from_numpy(slots.astype(np.int32))
            torch.index_select(steps, 0, chosen, out=torch.from_numpy(block))
            block *= self._words((size + 1) // 2).view(np.int32)[:size].astype(np.float32)
            block *= deviation
            elsewhere.append(start + np.flatnonzero(slots >= len(ziggurat.widths())))
        places = np.concatenate(elsewhere)
        values[places] = self._beside_the_rectangles(len(places)) * deviation
        return noise

    def _beside_the_rectangles(self, count: int) -> NDArray[np.float64]:
        values = np.empty(0)
        while len(values) < count:
            tries = self._uniform(3 * (2 * count + 64)).reshape(3, -1)
            values = np.append(values, ziggurat.beside_the_rectangles(*tries))
        return np.copysign(values[:count], self._words(count).view(np.int64))

    def _uniform(self, count: int) -> NDArray[np.float64]:
        """In (0, 1], and finest near zero, where the tails are made."""
        return (self._words(count) + 0.5) * 2.0**-64

    def _words(self, count: int) -> NDArray[np.uint64]:
        zeros = _ZEROS[: 8 * count] if count <= _VALUES_A_BLOCK else bytes(8 * count)
        return np.frombuffer(self._stream.update(zeros), dtype=np.uint64)


@cache
def _steps() -> NDArray[np.float32]:
    """For each slot, the factor that spreads a signed 32-bit number over its rectangle."""
    widths = ziggurat.widths()
    return np.pad(widths * 2.0**-31, (0, ziggurat.SLOTS - len(widths))).astype(np.float32)
