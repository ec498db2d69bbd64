"""Updates: rounded to a multiple of their own DP noise, below which there is nothing to keep."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_agent.codec import planes

Floats = NDArray[np.float32]

# In multiples of the noise. Past this, most of an update waits in the residual for many rounds.
COARSEST_STEP = 5.5
_COARSENING = 1.2


@dataclass(frozen=True)
class Quantised:
    step: float
    payload: bytes
    residual: Floats


def quantise(change: Floats, noise: float, multiple: float, room: float) -> Quantised:
    """At `multiple` times the noise, or coarser if that is what it takes to fit in `room` bytes."""
    preferred = attempt = _at_step(change, multiple * noise)
    while len(attempt.payload) > room and attempt.step * _COARSENING <= COARSEST_STEP * noise:
        attempt = _at_step(change, attempt.step * _COARSENING)
    return attempt if len(attempt.payload) <= room else preferred


def restore(step: float, payload: bytes, count: int) -> Floats:
    return planes.unpack(payload, count).astype(np.float32) * np.float32(step)


def round_to(values: Floats, step: float) -> planes.Integers:
    limit = planes.LARGEST // 4
    rounded: planes.Integers = (
        np.rint(values / np.float32(step)).clip(-limit, limit).astype(np.int32)
    )
    return rounded


def _at_step(change: Floats, step: float) -> Quantised:
    integers = round_to(change, step)
    residual = change - integers.astype(np.float32) * np.float32(step)
    return Quantised(step, planes.pack(integers), residual)
