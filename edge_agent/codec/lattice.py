"""Models as points on a lattice. Two versions differ by integers, so a delta is exact."""

import hashlib
import math
from dataclasses import dataclass

import cbor2
import numpy as np

from edge_agent.codec import planes
from edge_agent.codec.layout import Layout
from edge_agent.codec.uplink import Floats, round_to
from edge_agent.errors import BadInput

# Biases and norm scales matter more for each value than a large matrix does, and cost little.
_FULL_STEP_SIZE = 2048
_FINEST_SHARE = 1 / 8


@dataclass(frozen=True)
class Point:
    """The canonical model: one step for each trainable tensor, and integer multiples of it."""

    layout: Layout
    steps: tuple[float, ...]
    integers: planes.Integers

    @classmethod
    def nearest(cls, layout: Layout, steps: tuple[float, ...], weights: Floats) -> "Point":
        places = zip(layout.trainable, steps, strict=True)
        rounded = [round_to(weights[place], step) for (_, place), step in places]
        return cls(layout, steps, np.concatenate(rounded))

    @classmethod
    def from_snapshot(cls, layout: Layout, snapshot: bytes) -> "Point":
        steps, payload = cbor2.loads(snapshot)
        if len(steps) != len(layout.trainable):
            raise BadInput("the snapshot is of another model")
        return cls(layout, tuple(steps), planes.unpack(payload, layout.parameters))

    def snapshot(self) -> bytes:
        return cbor2.dumps([self.steps, planes.pack(self.integers)], canonical=True)

    def delta_from(self, earlier: "Point") -> bytes:
        return planes.pack(self.integers - earlier.integers)

    def moved_by(self, delta: bytes) -> "Point":
        change = planes.unpack(delta, len(self.integers))
        return Point(self.layout, self.steps, self.integers + change)

    def digest(self) -> bytes:
        digest = hashlib.sha256(self.layout.digest + cbor2.dumps(self.steps, canonical=True))
        digest.update(self.integers.astype("<i4", copy=False).data)
        return digest.digest()

    def weights(self) -> Floats:
        """One IEEE multiplication a value, which every processor rounds alike."""
        weights = self.integers.astype(np.float32)
        for (_, place), step in zip(self.layout.trainable, self.steps, strict=True):
            weights[place] *= np.float32(step)
        return weights


def choose_steps(layout: Layout, weights: Floats, round_change: float) -> tuple[float, ...]:
    """Steps the size of a round's expected change, but never so coarse as to erase a tensor."""
    steps = []
    for entry, place in layout.trainable:
        share = min(1.0, max(_FINEST_SHARE, math.sqrt(entry.size / _FULL_STEP_SIZE)))
        step = round_change * share
        spread = float(np.linalg.norm(weights[place])) / math.sqrt(max(1, entry.size))
        step = min(step, max(spread, step * _FINEST_SHARE)) if spread else step
        steps.append(float(np.float32(step)))
    return tuple(steps)
