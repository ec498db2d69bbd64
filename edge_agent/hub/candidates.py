"""The versions that a round could make, with all of its updates or only some."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_agent import rates
from edge_agent.codec.lattice import Point
from edge_agent.codec.uplink import Floats
from edge_agent.hub import combining
from edge_agent.hub.publishing import Optimiser
from edge_agent.hub.screening import Sound
from edge_agent.node.home import Home
from edge_agent.settings import Settings

_NOISY_TRIES = 8
_RELUCTANCE = 0.2


@dataclass(frozen=True)
class Candidate:
    """`cycles` is the share of the fleet that it speaks for, with those that the rule left out."""

    optimiser: Optimiser
    point: Point
    cycles: float
    left_out: frozenset[bytes] = frozenset()


@dataclass(frozen=True)
class Maker:
    """`fleet` holds each active agent's weight, and `longest` the norm that updates are cut to."""

    home: Home
    settings: Settings
    newest: Point
    optimiser: Optimiser
    fleet: dict[bytes, float]
    longest: float
    taper: float

    def of(self, sound: Sequence[Sound]) -> Candidate | None:
        """None if there are too few agents for the rule."""
        shares, cycles = self._shares(sound)
        if len(shares) < self.settings.aggregation.fewest_agents:
            return None
        change, left_out = combining.combine(
            self.home, self.settings.aggregation, sound, shares, self.longest, self._parameters
        )
        return replace(self._after(change, cycles), left_out=frozenset(left_out))

    def of_part(self, sound: Sequence[Sound], part: Sequence[Sound]) -> Floats:
        """The weights if, of a round's updates, all but this part had been zero."""
        shares, cycles = self._shares(sound)
        change = combining.mean(self.home, part, shares, self.longest, self._parameters)
        return self._after(change, cycles).point.weights()

    def of_noise(self, sound: Sequence[Sound]) -> Iterator[Floats]:
        """The weights if a round's updates had been nothing but their noise."""
        shares, cycles = self._shares(sound)
        planned = rates.planned_noise(self.settings, self._parameters)
        spreads = {
            each.update.peer_id: min(planned, each.norm / math.sqrt(self._parameters))
            for each in sound
        }
        spread = math.hypot(*(share * spreads[peer_id] for peer_id, share in shares.items()))
        generator = np.random.default_rng(list(self.home.random_bytes(16)))
        for _ in range(_NOISY_TRIES):
            noise = np.float32(spread) * generator.standard_normal(self._parameters, np.float32)
            yield self._after(noise, cycles).point.weights()

    def at_rest(self) -> Maker:
        """The same, but starting from the newest version as it is, with no momentum."""
        return replace(
            self, optimiser=Optimiser.at_rest(self.newest.weights(), self.optimiser.rate)
        )

    @property
    def _parameters(self) -> int:
        return self.newest.layout.parameters

    def _shares(self, sound: Sequence[Sound]) -> tuple[dict[bytes, float], float]:
        weights = {each.update.peer_id: self.fleet[each.update.peer_id] for each in sound}
        cycles = sum(weights.values())
        return {peer_id: weight / cycles for peer_id, weight in weights.items()}, cycles

    def _after(self, change: Floats, cycles: float) -> Candidate:
        aggregation = self.settings.aggregation
        change *= np.float32(self.taper)
        optimiser = self.optimiser.after(change, cycles, aggregation.momentum)
        # The last versions are the ones that stay in use, so they are rounded to the nearest.
        threshold = 0.5 + _RELUCTANCE * self.taper
        point = self.newest.towards(optimiser.ahead(aggregation.look_ahead), threshold)
        return Candidate(optimiser, point, cycles)
