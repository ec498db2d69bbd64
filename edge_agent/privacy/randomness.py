"""Poisson sampling and Gaussian noise from a cryptographic generator.

Whoever can predict the sample or the noise can subtract it, so both come from the AES-256-CTR
key stream and never from torch's or NumPy's generators.
"""

import math
import os
from typing import TYPE_CHECKING

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

KEY_BYTES = 32
_PAIRS_A_BLOCK = 1 << 16  # a block's intermediate arrays stay in the processor's cache
_ZEROS = memoryview(bytes(8 * _PAIRS_A_BLOCK))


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
            uniform = (self._words(draws) + 0.5) * 2.0**-64
            skipped = np.minimum(np.log(uniform) / math.log1p(-rate), count).astype(np.int64)
            parts.append(last + np.cumsum(skipped + 1))
            last = int(parts[-1][-1])
        chosen = np.concatenate(parts)
        return chosen[: np.searchsorted(chosen, count)]

    def normal(self, count: int, deviation: float = 1.0) -> "torch.Tensor":
        """`count` normal values around zero, as float32 on the CPU, by the Box–Muller transform.

        A radius takes 64 random bits, so the tails reach 9.4σ. With the 24 bits of a float32
        uniform they would end at 5.8σ, and a value beyond that would betray a record.
        """
        import torch  # sampling alone must not load torch

        pairs = (count + 1) // 2
        values = torch.empty(2 * pairs, dtype=torch.float32, device="cpu").numpy()  # aligned
        for start in range(0, pairs, _PAIRS_A_BLOCK):
            size = min(_PAIRS_A_BLOCK, pairs - start)
            # Signed integers convert faster, and floats keep their precision near zero, where
            # the tails are made.
            radius = self._words(size).view(np.int64).astype(np.float32)
            np.abs(radius, out=radius)
            radius += 0.5
            radius *= 2.0**-63
            # Unlike NumPy, torch shares the costly functions among the threads that it may use.
            torch.from_numpy(radius).log_()
            radius *= -2
            np.sqrt(radius, out=radius)
            radius *= deviation
            angle = self._words((size + 1) // 2).view(np.int32)[:size].astype(np.float32)
            angle *= math.pi * 2.0**-31
            block = values[2 * start : 2 * (start + size)].reshape(2, size)
            angles = torch.from_numpy(angle)
            torch.cos(angles, out=torch.from_numpy(block[0]))
            torch.sin(angles, out=torch.from_numpy(block[1]))
            block *= radius
        return torch.from_numpy(values[:count])

    def _words(self, count: int) -> NDArray[np.uint64]:
        zeros = _ZEROS[: 8 * count] if count <= _PAIRS_A_BLOCK else bytes(8 * count)
        return np.frombuffer(self._stream.update(zeros), dtype=np.uint64)
