"""What an agent's updates have been like: how they agree with others', and when that changes."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from edge_agent.codec.uplink import Floats
from edge_agent.hub import screening
from edge_agent.hub.screening import Sound
from edge_agent.node.home import Home
from store import schema
from store.transaction import Row, Transaction

_REMEMBERED, _FEWEST = 10, 4
_USUAL_RATIO = 1.5  # of norms
_USUAL_SWING = 0.1  # of cosines, beyond what chance gives
# In standard errors, how far below zero takes away all that each measure can.
_WORST_AGREEMENT, _WORST_EFFECT = 4.0, 3.0
_MOST_LOST_BY_DISAGREEING = 0.5


def cosines(home: Home, sound: Sequence[Sound], parameters: int) -> dict[int, float]:
    """Each update's cosine with the other agents' in its round, by its id."""

    def direction(each: Sound) -> Floats:
        return screening.values(home, each.update, parameters) / np.float32(each.norm or 1)

    by_agent = screening.grouped(sound, "peer_id")
    if len(by_agent) < 2:
        return {}
    total = sum(map(direction, sound))
    found: dict[int, float] = {}
    for own in by_agent.values():
        others = total - sum(map(direction, own))
        length = float(np.linalg.norm(others)) or 1.0
        found |= {each.update.id: float(np.dot(direction(each), others)) / length for each in own}
    return found


def recent(tx: Transaction, peer_id: bytes) -> list[Row]:
    """The agent's last measured updates, newest first."""
    updates = tx.latest(schema.updates, 2 * _REMEMBERED, peer_id=peer_id)
    return [update for update in updates if update.variance is not None][:_REMEMBERED]


def changes(earlier: Sequence[Row], update: Row, parameters: int) -> Iterator[str]:
    """How an update lies well outside the range of its agent's earlier ones, on either side."""
    for name in ("norm", "variance", "cosine"):
        seen = [value for each in earlier if (value := getattr(each, name)) is not None]
        if (value := getattr(update, name)) is None or len(seen) < _FEWEST:
            continue
        low, high = min(seen), max(seen)
        if name == "cosine":
            margin = max(high - low, _USUAL_SWING + 4 / math.sqrt(parameters))
            usual = low - margin <= value <= high + margin
        else:
            ratio = _USUAL_RATIO ** (2 if name == "variance" else 1)
            usual = low / ratio <= value <= high * ratio
        if not usual:
            yield f"its {name} is {value:.3g}, and was {low:.3g} to {high:.3g}"


def quality(tx: Transaction, sound: Sound, usual_norm: float, parameters: int) -> float:
    """From 0 to 1, by an update's own norm and its agent's recent agreement and effect.

    Colluders agree more than honest agents do, so agreement earns nothing, and the lack of it
    never costs everything.
    """
    updates, norm = recent(tx, sound.update.peer_id), sound.norm

    def shortfall(name: str, worst: float) -> float:
        seen = [value for each in updates if (value := getattr(each, name)) is not None]
        return min(1.0, max(0.0, -fmean(seen or [0.0]) / worst))

    # An update is mostly noise, and noisy estimates are best weighed by inverse variance.
    steadiness = min(1.0, _USUAL_RATIO * usual_norm / norm) ** 2 if norm and usual_norm else 1.0
    disagreement = shortfall("cosine", _WORST_AGREEMENT / math.sqrt(parameters))
    harm = shortfall("effect", _WORST_EFFECT)
    return steadiness * (1 - _MOST_LOST_BY_DISAGREEING * disagreement) * (1 - harm)
