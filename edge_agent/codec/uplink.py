"""Updates: rounded to a multiple of their own DP noise, below which there is nothing to keep.

What rounding leaves out is carried into the next update, so each value is a random walk. Sending a
step only once nearly all of it has built up, not half, stops a value from flickering between two
steps, and takes a third of the bits.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge_agent.codec import planes

Floats = NDArray[np.float32]

FURTHEST = planes.LARGEST // 4  # steps from zero, so that differences fit too
# The share of its residual by which an agent starts a run ahead of the base version. Without it
# the agent would send the same correction again while the first still waits, and the fleet swing.
ANTICIPATED = 0.7
# In multiples of the noise. Past this, most of an update waits in the residual for many rounds.
COARSEST_STEP = 8.0
_COARSENING = 1.2
# How far a Gaussian walk overshoots a threshold, on average, in multiples of its step.
_OVERSHOOT = 0.58
_FIRST_STEP = 2.0
_FULL_STEP_SIZE, _FINEST_SHARE = 4096, 1 / 8
_LARGE_SIZE, _LEAST_LARGE_SHARE = 32_768, 0.75


@dataclass(frozen=True)
class Quantised:
    step: float
    payload: bytes
    residual: Floats


def step_multiple(setting: float, parameters: int, carried: int) -> float:
    """The step for an update with a residual from `carried` others, as a multiple of its noise.

    It starts fine and grows as the walk spreads, or the first few updates would be empty.
    """
    # Each of many values learns less in a run, so more of what it learns would wait unsent.
    large_model_share = max(_LEAST_LARGE_SHARE, min(1.0, (_LARGE_SIZE / parameters) ** (1 / 8)))
    full = setting * small_model_share(parameters) * large_model_share
    return float(min(full, _FIRST_STEP * math.sqrt(1 + carried)))


def small_model_share(parameters: int) -> float:
    """A small model's bundles are mostly headers, so finer steps cost next to nothing."""
    return min(1.0, max(_FINEST_SHARE, parameters / _FULL_STEP_SIZE))


def quantise(change: Floats, noise: float, multiple: float, room: float) -> Quantised:
    """At `multiple` times the noise, or coarser if that is what it takes to fit in `room` bytes."""
    preferred = attempt = _at_step(change, multiple * noise, noise)
    while len(attempt.payload) > room and attempt.step * _COARSENING <= COARSEST_STEP * noise:
        attempt = _at_step(change, attempt.step * _COARSENING, noise)
    return attempt if len(attempt.payload) <= room else preferred


def restore(step: float, payload: bytes, count: int) -> Floats:
    return planes.unpack(payload, count).astype(np.float32) * np.float32(step)


def round_to(values: Floats, step: float, threshold: float = 0.5) -> planes.Integers:
    """Away from zero once `threshold` of a step is reached, and towards it otherwise."""
    steps = np.abs(values) / np.float32(step)
    steps += np.float32(1 - threshold)
    np.minimum(steps, FURTHEST, out=steps)
    rounded: planes.Integers = np.copysign(steps, values, out=steps).astype(np.int32)
    return rounded


def _at_step(change: Floats, step: float, noise: float) -> Quantised:
    integers = round_to(change, step, max(0.5, 1 - _OVERSHOOT * noise / step))
    residual = np.multiply(integers, -step, dtype=np.float32, casting="same_kind")
    residual += change
    return Quantised(step, planes.pack(integers), residual)
