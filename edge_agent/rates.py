"""Learning rates and lattice steps from public quantities: tuning on records spends privacy."""

import math

import numpy as np
from numpy.typing import NDArray

from edge_agent.settings import Settings, Training

# How much noise a record's whole life may put on each weight, times the fourth root of their count.
_LIFETIME_NOISE = 1.6
# A small network has further to go with each weight, and a linear model hardly minds.
_SMALL_MODEL, _MOST_BOLDNESS = 26_000, 2.5
USUAL_AGENTS = 10
_FEWEST_RUNS = 10
# With plenty of records the noise stops setting the limit, and plain stability does.
_LONGEST_STEP = 4.0
_LONGEST_RUN, _LONGEST_BOLD_RUN = 12.0, 24.0
_USUAL_NOISE_MULTIPLIER = 2.0


def planned_noise(settings: Settings, parameters: int) -> float:
    """The standard deviation that one run is expected to add to each weight."""
    training = settings.training
    if training.learning_rate is not None:
        unit = _noise_at_unit_rate(training, _USUAL_NOISE_MULTIPLIER, training.batch_size)
        return training.learning_rate * unit
    runs = max(_FEWEST_RUNS, settings.privacy.runs_per_record)
    # The hub's mean keeps 1/√n of the noise, so each of more agents may add more.
    crowd = max(1.0, (training.agents or 0) / USUAL_AGENTS)
    return (
        _boldness(parameters) * _LIFETIME_NOISE * math.sqrt(crowd / (runs * math.sqrt(parameters)))
    )


def learning_rate(
    settings: Settings, parameters: int, noise_multiplier: float, batch: float
) -> float:
    training = settings.training
    if training.learning_rate is not None:
        return training.learning_rate
    unit = _noise_at_unit_rate(training, noise_multiplier, batch)
    return min(planned_noise(settings, parameters) / unit, _highest_rate(training, parameters))


def longest_update(settings: Settings, parameters: int) -> float:
    """A norm well past any that these settings produce."""
    training = settings.training
    rate = training.learning_rate or _highest_rate(training, parameters)
    travel = rate * training.clip_norm * training.steps
    return 4 * (travel + planned_noise(settings, parameters) * math.sqrt(parameters))


def are_opposed(one: NDArray[np.float32], other: NDArray[np.float32], chance: float) -> bool:
    """Whether two moves point far apart, and by more than the cosine that chance could give."""
    return bool(one @ other < -max(0.4, chance) * np.linalg.norm(one) * np.linalg.norm(other))


def _noise_at_unit_rate(training: Training, noise_multiplier: float, batch: float) -> float:
    return noise_multiplier * training.clip_norm * math.sqrt(training.steps) / batch


def _boldness(parameters: int) -> float:
    return min(_MOST_BOLDNESS, max(1.0, math.sqrt(_SMALL_MODEL / parameters)))


def _highest_rate(training: Training, parameters: int) -> float:
    longest_run = min(_LONGEST_BOLD_RUN, _LONGEST_RUN * _boldness(parameters))
    return min(_LONGEST_STEP, longest_run / training.steps) / training.clip_norm
