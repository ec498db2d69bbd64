"""Models as points on a lattice. Two versions differ by integers, so a delta is exact."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cbor2
import numpy as np

from edge_agent.codec import cbor, planes
from edge_agent.codec.layout import Layout
from edge_agent.codec.uplink import FURTHEST, Floats, round_to, small_model_share
from edge_agent.errors import BadInput

# Biases and norm scales matter more for each value than a large matrix does, and cost little.
_FINEST_SHARE = 1 / 8
_COARSEST = 2  # times a tensor's first spread
_LARGEST_STEP = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Point:
    """The canonical model: one step for each trainable tensor, and integer multiples of it."""

    layout: Layout
    steps: tuple[float, ...]
    integers: planes.Integers

    @classmethod
    def nearest(cls, layout: Layout, steps: tuple[float, ...], weights: Floats) -> Point:
        places = zip(layout.trainable, steps, strict=True)
        rounded = [round_to(weights[place], step) for (_, place), step in places]
        return cls(layout, steps, np.concatenate(rounded))

    @classmethod
    def from_snapshot(cls, layout: Layout, snapshot: bytes) -> Point:
        steps, payload = _read_snapshot(layout, snapshot)
        return cls(layout, steps, planes.unpack(payload, layout.parameters))

    def towards(self, weights: Floats, threshold: float) -> Point:
        """A value moves only once it is `threshold` of a step out, so that it does not flicker."""
        integers = self.integers.copy()
        for (_, place), step in zip(self.layout.trainable, self.steps, strict=True):
            off = weights[place] - integers[place].astype(np.float32) * np.float32(step)
            integers[place] += round_to(off, step, threshold)
        return Point(self.layout, self.steps, integers.clip(-FURTHEST, FURTHEST, out=integers))

    def snapshot(self) -> bytes:
        return cbor2.dumps([self.steps, planes.pack(self.integers)], canonical=True)

    def moved_by(self, delta: bytes) -> Point:
        change = planes.unpack(delta, len(self.integers))
        return Point(self.layout, self.steps, self.integers + change)

    def digest(self) -> bytes:
        digest = hashlib.sha256(_heading(self.layout, self.steps))
        digest.update(self.integers.astype("<i4", copy=False).data)
        return digest.digest()

    def weights(self) -> Floats:
        """One IEEE multiplication a value, which every processor rounds alike."""
        weights = self.integers.astype(np.float32)
        for (_, place), step in zip(self.layout.trainable, self.steps, strict=True):
            weights[place] *= np.float32(step)
        return weights


def checked_chunks(layout: Layout, snapshot: bytes, expected: bytes) -> Iterator[planes.Integers]:
    """A snapshot's integers, a few at a time. After the last, a wrong digest raises BadInput."""
    steps, payload = _read_snapshot(layout, snapshot)
    digest = hashlib.sha256(_heading(layout, steps))
    for chunk in planes.unpack_chunks(payload, layout.parameters):
        digest.update(chunk.astype("<i4", copy=False).data)
        yield chunk
    if digest.digest() != expected:
        raise BadInput("the snapshot does not match its digest")


def delta(start: Iterable[planes.Integers], end: Iterable[planes.Integers]) -> bytes:
    """From the chunks of two versions, so that neither is ever whole in memory."""
    return planes.pack_chunks(new - old for old, new in zip(start, end, strict=True))


def choose_steps(layout: Layout, weights: Floats, round_change: float) -> tuple[float, ...]:
    """Steps the size of a round's expected change, but never so coarse as to erase a tensor."""
    # The size of the tensor that the average weight is in.
    usual_size = sum(entry.size**2 for entry, _ in layout.trainable) / layout.parameters
    steps = []
    for entry, place in layout.trainable:
        share = max(_FINEST_SHARE, math.sqrt(entry.size / usual_size))
        step = round_change * share * small_model_share(layout.parameters)
        spread = float(np.linalg.norm(weights[place])) / math.sqrt(max(1, entry.size))
        step = min(step, max(_COARSEST * spread, step * _FINEST_SHARE)) if spread else step
        steps.append(float(np.float32(step)))
    return tuple(steps)


def _read_snapshot(layout: Layout, snapshot: bytes) -> tuple[tuple[float, ...], bytes]:
    try:
        content = cbor.loads(snapshot, cbor.MOST_ITEMS + len(layout.trainable))
    except BadInput as fault:
        raise BadInput(f"the snapshot is damaged: {fault}") from None
    match content:
        case [list(steps), bytes(payload)] if all(map(_is_step, steps)):
            if len(steps) != len(layout.trainable):
                raise BadInput("the snapshot is of another model")
            return tuple(steps), payload
    raise BadInput("the snapshot is damaged: it does not hold steps and values")


def _is_step(step: object) -> bool:
    return isinstance(step, float) and 0 < step <= _LARGEST_STEP


def _heading(layout: Layout, steps: tuple[float, ...]) -> bytes:
    return layout.digest + cbor2.dumps(steps, canonical=True)
