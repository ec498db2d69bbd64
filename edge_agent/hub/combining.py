"""Sound updates into one change: clipped, discounted by age, and combined by the fleet's rule."""

import math
import tempfile
from collections.abc import Sequence
from statistics import median_low
from typing import IO

import numpy as np

from edge_agent import rates
from edge_agent.codec.uplink import Floats
from edge_agent.errors import Failure
from edge_agent.hub import rounds, rules, screening
from edge_agent.hub.screening import Sound
from edge_agent.node import memory
from edge_agent.node.home import Home
from edge_agent.settings import Aggregation, Settings
from store import schema

_NORMS_REMEMBERED = 50
_LONGEST_NORM = 3  # times the median


def combine(
    home: Home,
    settings: Aggregation,
    sound: Sequence[Sound],
    shares: dict[bytes, float],
    longest: float,
    parameters: int,
) -> tuple[Floats, set[bytes]]:
    """The change, and the agents that the rule left out. `shares` add up to 1."""
    if settings.rule == "mean":
        return mean(home, sound, shares, longest, parameters), set()
    return _robust(home, settings, sound, shares, longest, parameters)


def longest_norm(home: Home, settings: Settings, sound: Sequence[Sound], parameters: int) -> float:
    """The norm to which updates are clipped."""
    longest = rates.longest_update(settings, parameters)
    return min(longest, _LONGEST_NORM * usual_norm(home, settings.aggregation, sound) or longest)


def usual_norm(home: Home, settings: Aggregation, sound: Sequence[Sound]) -> float:
    """Of one agent's update."""
    with home.read() as tx:
        recent = tx.latest(schema.updates, _NORMS_REMEMBERED, state="counted")
    measured = [(update, update.norm) for update in recent]
    measured += [(each.update, each.norm) for each in sound]
    # A relay's sum is mostly noise too, of which the mean of n agents keeps 1/√n.
    seen: list[tuple[bytes, float]] = [
        (each.peer_id, norm * math.sqrt(each.agents or 1)) for each, norm in measured
    ]
    if settings.rule == "mean":
        return median_low(norm for _, norm in seen)
    # One say an agent, or a flood of tiny updates from one would clip all others to nothing.
    norms: dict[bytes, list[float]] = {}
    for peer_id, norm in seen:
        norms.setdefault(peer_id, []).append(norm)
    return median_low(map(median_low, norms.values()))


def _robust(
    home: Home,
    settings: Aggregation,
    sound: Sequence[Sound],
    shares: dict[bytes, float],
    longest: float,
    parameters: int,
) -> tuple[Floats, set[bytes]]:
    """The round's update by a robust rule, and the agents that the rule left out."""
    agents, own = list(shares), screening.grouped(sound, "peer_id")
    rows = (mean(home, own[peer_id], {peer_id: 1.0}, longest, parameters) for peer_id in agents)
    try:
        with _scratch(home) as file:
            contributions = rules.Contributions(file, rows)
            change, left_out = rules.combine(settings, contributions, list(shares.values()))
    except OSError as error:
        where = "memory" if home.guest else home.paths.folder
        room = f"{4 * parameters * len(agents):,} bytes in {where}"
        raise Failure(f"{settings.rule} needs {room} for this round: {error.strerror}") from error
    return change, {agents[row] for row in left_out}


def _scratch(home: Home) -> IO[bytes]:
    if home.guest:  # Its disk is outside the guest.
        return memory.unnamed_file()
    # In the home, since the system's temporary folder is often in memory. It has no name, so
    # a crash leaves nothing behind.
    return tempfile.TemporaryFile(dir=home.paths.folder)


def mean(
    home: Home, sound: Sequence[Sound], shares: dict[bytes, float], longest: float, parameters: int
) -> Floats:
    """Clipped and discounted updates, averaged by records within an agent and by shares across."""
    records = rounds.records_by_member(each.update for each in sound)
    total = np.zeros(parameters, np.float32)
    for each in sound:
        peer_id = each.update.peer_id
        # Discounts are left out of the divisor, or a lone old update would count in full.
        share = shares[peer_id] * each.update.records / records[peer_id]
        share *= rounds.freshness(each.staleness) * each.quality
        scale = share * longest / max(each.norm, longest)
        total += np.float32(scale) * (
            screening.values(home, each.update, parameters) if each.summed is None else each.summed
        )
    return total
