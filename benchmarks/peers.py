"""Other ways to send an update, put in place of the product's codec inside a simulated fleet.

Training, windows and the hub stay the product's, so only the codec differs. Values bypass the
link, and each peer is charged for its payload alone. Models come down unrounded, as float32.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import torch

from edge_agent.codec import lattice, planes, uplink
from edge_agent.simulator.fleet import Fleet

# A lattice some hundred times finer than the noise.
UNROUNDED = {"downlink_step": 0.01}
_BUCKET = 512

Codec = Callable[[np.ndarray, np.random.Generator], tuple[np.ndarray, int]]


def flower(values: np.ndarray, _: np.random.Generator) -> tuple[np.ndarray, int]:
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays

    sent = ndarrays_to_parameters([values])
    return parameters_to_ndarrays(sent)[0], sum(map(len, sent.tensors))


def top_k(values: np.ndarray, _: np.random.Generator) -> tuple[np.ndarray, int]:
    """The largest 1%, each as a float32 and a 16-bit gap."""
    kept = len(values) // 100
    places, sent = np.argpartition(np.abs(values), -kept)[-kept:], np.zeros_like(values)
    sent[places] = values[places]
    return sent, 6 * kept


def _rounded(values: np.ndarray, bits: int, chance: np.random.Generator) -> tuple[np.ndarray, int]:
    """Unbiased rounding, with a float32 scale for each bucket."""
    buckets = np.pad(values, (0, -len(values) % _BUCKET)).reshape(-1, _BUCKET)
    steps = np.abs(buckets).max(1, keepdims=True).clip(1e-30) / (2 ** (bits - 1) - 1)
    sent = np.floor(buckets / steps + chance.random(buckets.shape, np.float32)) * steps
    return sent.ravel()[: len(values)], len(values) * bits // 8 + 4 * len(steps)


def eight_bit(values: np.ndarray, chance: np.random.Generator) -> tuple[np.ndarray, int]:
    return _rounded(values, 8, chance)


def four_bit(values: np.ndarray, chance: np.random.Generator) -> tuple[np.ndarray, int]:
    return _rounded(values, 4, chance)


def eden(values: np.ndarray, chance: np.random.Generator) -> tuple[np.ndarray, int]:
    import srrcomp

    coder = srrcomp.Eden(gpuacctype="torch")
    parts = coder.compress(torch.from_numpy(values), 1, int(chance.integers(2**31)))
    return coder.decompress(parts).numpy(), sum(part["packed_bins"].nbytes + 4 for part in parts)


@dataclass(frozen=True)
class Peer:
    """A campaign's `meddle`. With `feedback`, what was not sent is added to the next update."""

    codec: Codec
    feedback: bool = False

    def bits(self, parameters: int) -> float:
        chance = np.random.default_rng(0)
        _, size = self.codec(chance.standard_normal(parameters, np.float32), chance)
        return 8 * size / parameters

    def __call__(self, fleet: Fleet) -> None:
        shelf, chance = _Shelf(fleet.hub.home.paths.folder), np.random.default_rng(fleet.world.seed)

        def quantise(change: np.ndarray, *_: object) -> uplink.Quantised:
            sent, _ = self.codec(change, chance)
            return uplink.Quantised(1.0, shelf.put(sent), (change - sent) * self.feedback)

        def moved_by(point: lattice.Point, ticket: bytes) -> lattice.Point:
            return lattice.Point(point.layout, point.steps, shelf.get(ticket))

        uplink.ANTICIPATED = 0.0
        uplink.quantise, uplink.restore = quantise, lambda _, ticket, __: shelf.get(ticket)
        lattice.delta = lambda _, end: shelf.put(np.concatenate(list(end)))
        lattice.Point.moved_by = moved_by
        _store_raw_integers()


class _Shelf:
    """Holds arrays on disk while a short ticket crosses the link."""

    def __init__(self, parent: Path) -> None:
        self._folder, self._tickets = Path(tempfile.mkdtemp(dir=parent)), count()

    def put(self, values: np.ndarray) -> bytes:
        ticket = str(next(self._tickets))
        np.save(self._folder / ticket, values)
        return ticket.encode()

    def get(self, ticket: bytes) -> np.ndarray:
        return np.load(self._folder / f"{ticket.decode()}.npy")


def _store_raw_integers() -> None:
    """Packing so fine a lattice would take most of a campaign's time, and change nothing."""
    unpack_chunks = planes.unpack_chunks
    planes.pack = lambda values: values.astype("<i4").tobytes()
    planes.unpack_chunks = lambda data, count: (
        [np.frombuffer(data, "<i4")] if len(data) == 4 * count else unpack_chunks(data, count)
    )


PEERS = {
    "Flower, float32": Peer(flower),
    "8-bit": Peer(eight_bit),
    "4-bit": Peer(four_bit),
    "EDEN, 1 bit": Peer(eden),
    "Top 1%": Peer(top_k, feedback=True),
}
