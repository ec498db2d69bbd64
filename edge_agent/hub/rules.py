"""Rules that a few bad agents cannot steer, each over one contribution an agent.

They compare all contributions at every coordinate. So that memory does not grow with the round,
contributions wait in a file and come back in stripes: a few coordinates of every agent at once.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np
from numpy.typing import NDArray

from edge_agent.codec.uplink import Floats
from edge_agent.settings import Aggregation

Doubles = NDArray[np.float64]

_STRIPE_VALUES = 1 << 20
_VALUE_BYTES = 4


class Contributions:
    """A matrix with a row for each agent, kept in an empty file that the caller owns."""

    def __init__(self, file: IO[bytes], rows: Iterable[Floats]) -> None:
        self._file, self.agents, self.parameters = file, 0, 0
        for row in rows:
            file.write(np.ascontiguousarray(row, np.float32).data)
            self.agents, self.parameters = self.agents + 1, len(row)

    def stripes(self) -> Iterator[Floats]:
        width = max(1, _STRIPE_VALUES // self.agents)
        for start in range(0, self.parameters, width):
            stripe = np.empty((self.agents, min(width, self.parameters - start)), np.float32)
            for agent, row in enumerate(stripe):
                # Not mapped, because mapped pages count as this process's memory.
                self._file.seek((agent * self.parameters + start) * _VALUE_BYTES)
                row[:] = np.frombuffer(self._file.read(row.nbytes), np.float32)
            yield stripe


def combine(
    settings: Aggregation, contributions: Contributions, weights: Sequence[float]
) -> tuple[Floats, list[int]]:
    """The round's update, and the rows that were left out of it altogether."""
    if contributions.agents < settings.fewest_agents:
        raise ValueError(settings.requirement)
    shares, stripes = np.array(weights, np.float64), contributions.stripes()
    left_out: list[int] = []
    parts: Iterator[Doubles]
    match settings.rule:
        case "median":
            parts = map(_median, stripes)
        case "trimmed-mean":
            parts = (_trimmed_mean(stripe, shares, settings.tolerate) for stripe in stripes)
        case "multi-krum":
            scores = _krum_scores(contributions, settings.tolerate)
            left_out = sorted(np.argsort(scores, kind="stable")[-settings.tolerate :].tolist())
            shares[left_out] = 0
            parts = (shares @ stripe / shares.sum() for stripe in stripes)
        case "mean":
            raise ValueError("the mean is a running sum, which needs no file")
    return np.concatenate([part.astype(np.float32) for part in parts]), left_out


def _median(stripe: Floats) -> Doubles:
    """Unweighted, or a bad agent could claim its way to the middle."""
    ordered, agents = np.sort(stripe, axis=0), len(stripe)
    middle: Doubles = ordered[(agents - 1) // 2 : agents // 2 + 1].mean(axis=0, dtype=np.float64)
    return middle


def _trimmed_mean(stripe: Floats, shares: Doubles, tolerate: int) -> Doubles:
    """Trimmed by count and weighted only then, so it stays within the honest agents' range."""
    kept = np.argsort(stripe, axis=0, kind="stable")[tolerate:-tolerate]
    return np.asarray(np.average(np.take_along_axis(stripe, kept, 0), axis=0, weights=shares[kept]))


def _krum_scores(contributions: Contributions, tolerate: int) -> Doubles:
    """Each row's summed squared distance to its n − f − 2 nearest (Blanchard et al., 2017)."""
    agents = contributions.agents
    products = np.zeros((agents, agents))
    for stripe in contributions.stripes():
        # Distances come from differences of these sums, which single precision would lose.
        precise = stripe.astype(np.float64)
        products += precise @ precise.T
    squares = products.diagonal()
    distances = squares[:, None] + squares[None, :] - 2 * products
    np.fill_diagonal(distances, np.inf)
    scores: Doubles = np.sort(distances, axis=1)[:, : agents - tolerate - 2].sum(axis=1)
    return scores
