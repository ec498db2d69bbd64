"""When a candidate fails on the held-out set: finding its cause, and a version without that."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_agent.hub.candidates import Candidate, Maker
from edge_agent.hub.holdout import HeldOut
from edge_agent.hub.screening import Sound, grouped
from edge_agent.hub.vetting import Standard
from edge_agent.learning import Scores


@dataclass(frozen=True)
class Verdict:
    """What to publish, if anything. `fault` is why the round's first candidate was withheld."""

    candidate: Candidate | None
    scores: Scores | None = None
    fault: str | None = None
    culprits: frozenset[bytes] = frozenset()


def vet(maker: Maker, held_out: HeldOut, sound: Sequence[Sound]) -> Verdict:
    standard = Standard.of(held_out)

    def by_noise(some: Sequence[Sound]) -> Iterator[Scores]:
        yield from map(held_out.score, maker.at_rest().of_noise(some))

    def tried(some: Sequence[Sound]) -> Verdict:
        if (candidate := maker.of(some)) is None:
            return Verdict(None)
        scores = held_out.score(candidate.point.weights())
        fault = standard.fault(scores, by_noise(some))
        return Verdict(None if fault else candidate, scores, fault)

    first = last = tried(sound)
    if not first.fault:
        return first
    if standard.fault(held_out.score(maker.of_part(sound, ()))):
        # It fails with no updates at all, so momentum carries what earlier rounds let through.
        maker = maker.at_rest()
        if not (last := tried(sound)).fault:
            return replace(last, fault=first.fault)

    if sound[0].summed is not None:
        everyone = frozenset(each.update.peer_id for each in sound)
        return Verdict(None, None, first.fault, everyone)  # A masked sum cannot be taken apart.
    assert last.scores
    suspects = _by_harm(maker, held_out, sound, last.scores)

    def without(count: int) -> Verdict:
        dropped = set(suspects[:count])
        return tried([each for each in sound if each.update.peer_id not in dropped])

    # Without all of them there is no candidate to fail, so the search always ends on a pass.
    count = bisect_left(range(len(suspects)), True, lo=1, key=lambda n: not without(n).fault)
    return replace(without(count), fault=first.fault, culprits=frozenset(suspects[:count]))


def _by_harm(
    maker: Maker, held_out: HeldOut, sound: Sequence[Sound], failed: Scores
) -> list[bytes]:
    """The agents, first the one that adds most to the loss of the records that got worse."""
    hurt = ~(failed.scores >= held_out.newest.scores) | ~np.isfinite(failed.losses)
    parts = grouped(sound, "peer_id")

    def harm(peer_id: bytes) -> float:
        loss = float(held_out.score(maker.of_part(sound, parts[peer_id])).losses[hurt].sum())
        return math.inf if math.isnan(loss) else loss

    return sorted(parts, key=harm, reverse=True)
