"""Whether a candidate version is fit to publish, by the held-out set.

A fleet with uneven classes swings from version to version, and more while it is still poor. So
every limit is relative to recent versions and grows with their error, and a candidate must pass it
by more than the sample's own chance.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from edge_agent.hub.holdout import HeldOut, class_scores
from edge_agent.learning import Scores
from store import schema
from store.transaction import Row

_VERSIONS_COMPARED = 10
_STANDARD_ERRORS = 2
_OVERALL, _OVERALL_BY_ERROR = 0.02, 0.25
_OTHER_MEASURES = 0.3  # of the scores' size
_CLASS = 0.2
_COMPARABLE = 0.15
_CONFIDENT, _CONFIDENT_ERRORS = 0.9, 0.02
_TIMES_NOISE = 2


@dataclass(frozen=True)
class Setback:
    """How far a candidate falls back in one respect, and how far it may."""

    size: float
    allowed: float
    words: str


class Standard:
    """`recent` are the last versions, and `newest` the scores of the last, which always passes."""

    def __init__(self, newest: Scores, recent: Sequence[Row], names: list[str] | None) -> None:
        self._newest, self._names = newest, names
        standing = [version for version in recent if not version.withdrawn]
        sign = -1 if newest.measure == "loss" else 1
        scored = [sign * version.score for version in standing if version.score is not None]
        self._best = max([*scored, newest.mean])
        self._classes = [version.class_scores for version in standing if version.class_scores]

    @classmethod
    def of(cls, held_out: HeldOut) -> Standard:
        newest = held_out.newest
        with held_out.home.read() as tx:
            return cls(newest, tx.latest(schema.versions, _VERSIONS_COMPARED), tx.fact("classes"))

    def fault(self, candidate: Scores, noisy: Iterable[Scores] = ()) -> str | None:
        """`noisy` are versions that noise alone would have made. They are read only if needed."""
        was_finite = np.isfinite(self._newest.losses)
        if not candidate.finite_weights or not np.isfinite(candidate.losses[was_finite]).all():
            return "its outputs are not finite"
        setbacks = self._setbacks(candidate)
        failed = {at: each for at, each in enumerate(setbacks) if each.size > each.allowed}
        if failed:
            for by_noise in map(self._setbacks, noisy):
                failed = {
                    at: each
                    for at, each in failed.items()
                    if each.size > _TIMES_NOISE * by_noise[at].size
                }
        return "; ".join(each.words for each in list(failed.values())[:3]) or None

    def _setbacks(self, candidate: Scores) -> list[Setback]:
        setbacks = [self._overall(candidate)]
        if candidate.measure == "accuracy" and candidate.labels is not None:
            setbacks += [*self._misses(candidate), self._confident_errors(candidate)]
        return setbacks

    def _overall(self, candidate: Scores) -> Setback:
        before, now = self._newest.mean, candidate.mean
        known = self._newest.scores[np.isfinite(self._newest.scores)]
        spread = float(known.std()) if len(known) else 0.0
        if candidate.measure == "accuracy":
            tolerance = _OVERALL + _OVERALL_BY_ERROR * (1 - self._best)
        else:
            tolerance = _OTHER_MEASURES * max(abs(self._best), spread)
        # Counted from the best of late, so that a slow decline fails as a sudden one does.
        allowed = max(0.0, tolerance - (self._best - before))
        gains = candidate.scores - self._newest.scores
        gains = gains[np.isfinite(gains)]
        chance = _STANDARD_ERRORS * float(gains.std()) / math.sqrt(len(gains)) if len(gains) else 0
        words = f"{candidate.measure} would go from {self._newest.summary:,.3f}"
        return Setback(before - now, allowed + chance, f"{words} to {candidate.summary:,.3f}")

    def _misses(self, candidate: Scores) -> Iterable[Setback]:
        before, now = (class_scores(each, self._names) or [] for each in (self._newest, candidate))
        error = 1 - fmean(right for _, _, right in before)
        alike = [
            classes
            for classes in self._classes
            if 1 - fmean(right for _, _, right in classes) <= error + _COMPARABLE
        ]
        for at, (name, records, right) in enumerate(now):
            worst = min(classes[at][2] for classes in [before, *alike])
            allowed = _CLASS + error + _STANDARD_ERRORS * 0.5 / math.sqrt(records)
            words = (
                f"it would miss {1 - right:.0%} of class {name}, against {1 - before[at][2]:.0%}"
            )
            yield Setback(worst - right, allowed, words)

    def _confident_errors(self, candidate: Scores) -> Setback:
        assert candidate.doubts is not None
        new = int(((self._newest.scores > 0) & (candidate.doubts >= _CONFIDENT)).sum())
        # While the model is poor, much of what it gets right is luck.
        expected = len(candidate.scores) * (_CONFIDENT_ERRORS + (1 - self._newest.mean) ** 3)
        words = f"it would make {new:,} confident errors on records that are now right"
        return Setback(new, expected + _STANDARD_ERRORS * math.sqrt(expected), words)
