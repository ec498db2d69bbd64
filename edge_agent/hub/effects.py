"""Whether an update helps or harms on the held-out set.

An honest agent's update is a mix of its classes' downhill steps. Measured along the held-out set's
plain gradient, an uneven mix often looks harmful. So it is measured along the direction that every
class's step shares, where any honest mix does some good. The result is in standard errors: of the
update's own noise, or of the held-out sample, whichever is the larger.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edge_agent.codec.uplink import Floats
from edge_agent.hub import screening
from edge_agent.hub.holdout import HeldOut
from edge_agent.hub.screening import Sound
from edge_agent.learning import Judge, Stock
from edge_agent.node import versions
from edge_agent.node.home import Home
from store import schema
from store.transaction import Row, Transaction

Positions = NDArray[np.int64]

FEWEST_RECORDS = 4  # of each class
_MOST_CLASSES = 256
_MOST_RECORDS = 2048
_CELLS, _RANGES = 32, 8
_VALUES_HELD = 1 << 24
# Where the classes' steps nearly cancel, what they share exactly is mostly sampling error.
_RIDGE = 0.1
_SHORTEST = 1e-12


def gap(held_out: HeldOut) -> str | None:
    """Why these records cannot judge agents. One with a class that they lack would look harmful."""
    labels, words = held_out.newest.labels, "agents are not judged, since the held-out set has"
    if labels is None:
        return f"{words} fewer than {_CELLS} records" if held_out.stock.size < _CELLS else None
    classes = held_out.learner.class_count(held_out.stock)
    counts = np.bincount(labels.clip(0), minlength=classes)
    if not (scarce := np.flatnonzero(counts < FEWEST_RECORDS).tolist()):
        return None
    with held_out.home.read() as tx:
        names = dict(enumerate(tx.fact("classes", ())))
    listed = ", ".join(names.get(label, str(label)) for label in scarce[:3])
    more = f" and {len(scarce) - 3} more" * (len(scarce) > 3)
    return f"{words} fewer than {FEWEST_RECORDS} records of class {listed}{more}"


def measure(
    home: Home, held_out: HeldOut, sound: Sequence[Sound], clip_norm: float, parameters: int
) -> dict[int, float]:
    """Each update's effect, by its id, at the version that it was trained on."""
    cells = _cells(held_out)
    sketch = _Sketch(parameters, _VALUES_HELD // sum(map(len, cells)), home.random_bytes(16))
    found = {}
    steps = np.empty((len(cells), len(cells[0]), sketch.width), np.float32)
    for base, trained in screening.grouped(sound, "base_version").items():
        with home.read() as tx:
            weights = versions.load(tx, _nearest_kept(tx, base)).weights()
        for group, fold in np.ndindex(steps.shape[:2]):
            step = held_out.learner.downhill(weights, held_out.stock, cells[group][fold], clip_norm)
            steps[group, fold] = sketch.of(step)
        shared = SharedDirection(steps)
        for update in (each.update for each in trained):
            found[update.id] = shared.effect(sketch.of(screening.values(home, update, parameters)))
    return found


class SharedDirection:
    """`steps` holds a downhill step for each class and each fold of its records."""

    def __init__(self, steps: Floats) -> None:
        self._steps = steps
        means = steps.mean(axis=1)
        products = (means @ means.T).astype(np.float64)
        # At the same angle to each, or a common class, whose step is short, would seem to do harm.
        lengths = np.sqrt(products.diagonal()).clip(_SHORTEST)
        self._mix = np.linalg.solve(products + _RIDGE * np.diag(lengths**2), lengths)
        self._length = math.sqrt(max(0.0, self._mix @ products @ self._mix))

    def effect(self, change: Floats) -> float:
        along = self._steps @ (change / (np.linalg.norm(change) or 1))
        noise = self._length / math.sqrt(len(change))
        sampling = math.sqrt(self._mix**2 @ along.var(axis=1, ddof=1) / along.shape[1])
        return float(self._mix @ along.mean(axis=1) / (max(noise, sampling) or 1))


class _Sketch:
    """A large model's values, added up under secret signs into few, which keeps their angles."""

    def __init__(self, parameters: int, width: int, secret: bytes) -> None:
        self.width = min(parameters, width)
        generator = np.random.default_rng(list(secret))
        self._signs = 2 * generator.integers(2, size=parameters, dtype=np.int8) - 1

    def of(self, values: Floats) -> Floats:
        total = np.zeros(self.width, np.float32)
        for start in range(0, len(values), self.width):
            part = values[start : start + self.width] * self._signs[start : start + self.width]
            total[: len(part)] += part
        return total


def _cells(held_out: HeldOut) -> list[list[Positions]]:
    """The records of each class, dealt into folds whose spread gives the sampling error."""
    labels = held_out.newest.labels
    groups = _kinds(held_out.stock, held_out.learner) if labels is None else labels % _MOST_CLASSES
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    members = [each[:: math.ceil(len(each) * len(members) / _MOST_RECORDS)] for each in members]
    folds = min(max(2, _CELLS // len(members)), *map(len, members))
    return [[each[fold::folds] for fold in range(folds)] for each in members]


def _kinds(stock: Stock, learner: Judge) -> NDArray[np.int64]:
    """What stands in for classes: the targets themselves if they repeat, or else ranges of them."""
    targets = learner.targets(stock)
    _, kinds, counts = np.unique(targets, axis=0, return_inverse=True, return_counts=True)
    if counts.min() >= FEWEST_RECORDS:
        return kinds.ravel() % _MOST_CLASSES
    centred = targets - targets.mean(axis=0)
    widest = centred @ np.linalg.svd(centred, full_matrices=False).Vh[0]
    ranks: NDArray[np.int64] = widest.argsort().argsort()
    return ranks * _RANGES // len(ranks)


def _nearest_kept(tx: Transaction, number: int) -> Row:
    version = tx.get(schema.versions, number=number)
    if version.weights_id:
        return version
    kept = (each for each in tx.all(schema.versions) if each.weights_id)
    return min(kept, key=lambda each: abs(each.number - number))
